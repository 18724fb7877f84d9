"""Matching column names as people type them, and finding cells that hold no usable text."""

import math
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

HALF_CHARACTER = re.compile("[\ud800-\udfff]")
WRITTEN_BY_PROGRAMS = ("agent_name", "data_source")
"""Columns that match only with their underscore: a spreadsheet's "Agent Name" is likely the user's own column."""


def known_name(name: str, columns: tuple[str, ...]) -> str | None:
    """The one of `columns` that `name` matches in any case and spacing, or None: "Task ID" is task_id."""
    known = name if name in columns else next((each for each in columns if _plain(each) == _plain(name)), None)
    return None if known in WRITTEN_BY_PROGRAMS and known != name.strip().lower() else known


def with_known_names(row: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """The row with these columns under their own names, whatever their case or spacing in it."""
    return dict(zip(_names(tuple(row), tuple(columns)), row.values(), strict=True))


@lru_cache(maxsize=64)
def _names(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[str]:
    names: dict[str, str] = {}
    for key in keys:
        name = known_name(key, columns) or key
        if name in keys and key.strip().lower() != name.lower():
            name = key  # "Task ID" beside task_id is a column of its own.
        if name in names:
            raise ValueError(f"two columns differ only in letter case or spacing ({names[name]}, {key}). Rename one.")
        names[name] = key
    return list(names)


@lru_cache(maxsize=256)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, NaN or only spaces."""
    if isinstance(value, float):
        return math.isnan(value)  # What pandas puts in an empty cell.
    return value is None or (isinstance(value, str) and not value.strip())


def require_unicode(value: Any, column: str) -> None:
    """Raise a ValueError if a text holds a lone surrogate. JSON allows one, but no tokenizer or parquet file does."""
    if isinstance(value, str) and not value.isascii() and (half := HALF_CHARACTER.search(value)):
        raise ValueError(f"the column '{column}' holds {half[0]!a}, which is half of a character. Remove it.")


def encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, so that it can be encoded as UTF-8."""
    return text.encode(errors="replace").decode()


def as_text(value: Any) -> str:
    """A cell as text. One that was saved as a number is its digits: 1885.0 is "1885"."""
    if isinstance(value, str):
        return value.strip()
    if type(value) not in (int, float) or is_blank(value):
        raise ValueError(f"{value!r:.60} is not text")
    return str(value).removesuffix(".0")
