"""Papers, their arXiv ids and their dates."""

import calendar
import re
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from agent_r1.data.columns import encodable, is_blank

ARXIV_ID = re.compile(
    r"(?:arxiv:\s*|(?:https?://)?(?:\w+\.)?arxiv\.org/(?:abs|pdf|html)/)?"
    r"(?:(?P<month>[0-9]{1,2}(?:0[1-9]|1[0-2]))\.(?P<number>[0-9]{1,5})"
    r"|(?P<archive>[a-z-]+)(?:\.[a-z-]+)?/(?P<serial>[0-9]{2}(?:0[1-9]|1[0-2])[0-9]{3}))"
    r"(?:v[0-9]+)?(?:\.pdf)?/?"
)
FIRST_MONTH_OF_FIVE_DIGITS = "1501"
FIRST_YEAR = 1991


@dataclass(frozen=True)
class Paper:
    id: str
    """The arXiv id or, without one, `service_id`."""
    service_id: str
    title: str
    abstract: str


def find_arxiv_id(value: Any) -> str | None:
    """The arXiv id that a value spells, without its version, or None.

    An id that was saved as a number gets its zeros back: 805.051 is 0805.0510.
    """
    if not (match := ARXIV_ID.fullmatch(str(value).strip().lower())):
        return None
    if match["archive"]:
        return f"{match['archive']}/{match['serial']}"
    month = match["month"].zfill(4)
    digits = 5 if month >= FIRST_MONTH_OF_FIVE_DIGITS else 4
    return f"{month}.{match['number'].ljust(digits, '0')}" if len(match["number"]) <= digits else None


def arxiv_id(value: Any, column: str) -> str:
    if found := find_arxiv_id(value):
        return found
    raise ValueError(f"{column} has {value!r:.60}, which is no arXiv id. Write it like 2210.05663 or hep-th/9901001.")


def arxiv_ids(value: Any, column: str) -> list[str]:
    """The distinct arXiv ids in a list, or in the text that a table's cell makes of one."""
    if isinstance(value, str):
        value = re.findall(r"""[^\s,;|\[\]'"]+""", value)
    listed = value if isinstance(value, list) else [] if is_blank(value) else [value]
    return list(dict.fromkeys(arxiv_id(each, column) for each in listed))


def read_date(value: Any, column: str) -> date | None:
    if is_blank(value):
        return None
    try:
        return datetime.fromisoformat(str(value).strip().removesuffix(".0")).date()
    except ValueError:
        raise ValueError(
            f"{column} has {value!r:.60}, which is no date. Write it like 2024-10-31 or 20241031."
        ) from None


def end_of_month(year: int, month: int) -> date:
    return date(year, month, calendar.monthrange(year, month)[1])


def submitted_by(paper_id: str) -> date:
    """The last day of the month that an arXiv id names."""
    digits = paper_id.rpartition("/")[2]
    return end_of_month(FIRST_YEAR + (int(digits[:2]) - FIRST_YEAR) % 100, int(digits[2:4]))


def one_line(text: str) -> str:
    return " ".join(encodable(text).split())
