"""What a table may hold that its owner did not mean as it is read."""

import re
from collections.abc import Sequence

from agent_r1.data.columns import is_blank, known_name
from agent_r1.data.layouts import ANSWER_COLUMNS
from agent_r1.data.tables import Located, Record, Table
from agent_r1.errors import Notify
from agent_r1.trajectory import Task

TOTAL = re.compile(r"((?P<sub>sub)[- ]?|grand )?(totals?|sum|summe|gesamt|average|合计|总计):?", re.IGNORECASE)
FIGURE = re.compile(r"[-+$€£%\d\s.,]*|=.*")
LIKE_AN_ANSWER = re.compile(
    r"(\w+[ _-])?(solution|answer|label|target|output|response|completion|reference|result|truth)s?"
    "|gold|expected|gt|ans",
    re.IGNORECASE,
)
PRINTED_BY_PYTHON = re.compile(r"\[?\{'[^']*': .*\}\]?|\['.*'\]", re.DOTALL)


def task_rows(table: Table, notify: Notify) -> list[Located]:
    """Without a spreadsheet's totals."""
    kept: list[Located] = []
    for number, (place, row) in enumerate(table.rows, 1):
        if kept and _is_total(row, is_at_end=number > len(table.rows) - 2):
            notify(f"{table.source}, {place} is a row of totals, and so no task.")
        else:
            kept.append((place, row))
    for column, value in kept[0][1].items() if kept else ():
        if isinstance(value, str) and PRINTED_BY_PYTHON.fullmatch(value):
            notify(f"Warning: in {table.source}, '{column}' is read as text. For lists or objects, write it as JSON.")
    return kept


def _is_total(row: Record, is_at_end: bool) -> bool:
    words = (value for value in row.values() if not (is_blank(value) or _is_figure(value)))
    label = next(words, None)
    found = TOTAL.fullmatch(label.strip()) if isinstance(label, str) else None
    # Anywhere but in front, "Total" may be an answer.
    is_first = found and label == next(value for value in row.values() if not is_blank(value))
    return bool(found and is_first and (is_at_end or found["sub"]) and next(words, None) is None)


def _is_figure(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(FIGURE.fullmatch(value)))


def warn_of_empty_questions(source: str, placed: Sequence[tuple[str, Task]], notify: Notify) -> None:
    """Where all are empty, they are stand-ins for what an environment will ask."""
    empty = [place for place, task in placed if is_blank(task.instruction)]
    if 0 < len(empty) < len(placed):
        notify(f"Warning: {len(empty)} of {len(placed)} tasks in {source} ask nothing, the first in {empty[0]}.")


def warn_of_missing_answers(source: str, placed: Sequence[tuple[str, Task]], notify: Notify) -> None:
    """A data set without any answers is not odd: an environment or a judge may score it."""
    missing = [(place, task) for place, task in placed if is_blank(task.ground_truth)]
    if not missing:
        return
    place, task = missing[0]
    start = f"Warning: {len(missing)} of {len(placed)} tasks in {source} have no ground truth, the first in {place}."
    columns = [*task.metadata, *(task.get("reward_model") or {})]
    others = [name for name in columns if LIKE_AN_ANSWER.fullmatch(name) and not known_name(name, ANSWER_COLUMNS)]
    if len(missing) < len(placed) or any(known_name(name, ANSWER_COLUMNS) for name in task.metadata):
        notify(f"{start} Fill in their answers, or remove them.")
    elif others:
        notify(f"{start} If '{others[0]}' holds it, rename that to ground_truth.")
