"""Checked reading of the fields of products and goals."""

from collections.abc import Mapping
from typing import Any

from agent_r1.data.columns import encodable


def first_of(record: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that is not None. WebShop's raw files and its loader name a field differently."""
    return next((record[name] for name in names if record.get(name) is not None), None)


def text(value: Any, field: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"'{field}' must be text, not {value!r:.60}.")
    return encodable(value)


def texts(value: Any, field: str) -> list[str]:
    """A field as a list of texts. A lone text counts as a list of one."""
    if value is None:
        return []
    return [text(each, field) for each in (value if isinstance(value, list) else [value])]
