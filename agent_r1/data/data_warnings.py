"""Checks for likely mistakes in a task table: rows of totals, empty questions and missing answers."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from agent_r1.data.columns import is_blank, known_name
from agent_r1.data.layouts import ANSWER_COLUMNS, is_seed
from agent_r1.data.tables import Located, Record, Table, table_suffix
from agent_r1.errors import DataError, Notify
from agent_r1.trajectory import Task

TOTAL = re.compile(r"((?P<sub>sub)[- ]?|grand )?(totals?|sum|summe|gesamt|average|合计|总计):?", re.IGNORECASE)
ROUNDING = 0.051
FIGURE = re.compile(r"[-+$€£%\d\s.,]*|=.*")
LIKE_AN_ANSWER = re.compile(
    r"(\w+[ _-])?(solution|answer|label|target|output|response|completion|reference|result|truth)s?"
    "|gold|expected|gt|ans",
    re.IGNORECASE,
)


def task_rows(table: Table, notify: Notify) -> list[Located]:
    """The table's rows, without any rows of totals that a spreadsheet has added."""
    kept: list[Located] = [] if table_suffix(Path(table.source)) in (".csv", ".tsv") else table.rows
    block = 0
    for number, (place, row) in enumerate([] if kept else table.rows, 1):
        if not kept or not _is_labelled_total(row, is_at_end=number > len(table.rows) - 2):
            kept.append((place, row))
        elif _adds_up(row, kept) or _adds_up(row, kept[block:]):
            notify(f"{table.source}, {place} is a row of totals, and so no task.")
            block = len(kept)
        else:
            notify(f"{table.source}, {place} is read as a task, since its figures are no totals of the rows above.")
            kept.append((place, row))
    return kept


def _adds_up(row: Record, above: list[Located]) -> bool:
    """Whether a row can be a total of those above: it has a formula, a column's sum or mean, or no figure at all."""
    figures = {name: value for name, value in row.items() if not is_blank(value) and _is_figure(value)}
    for name, value in figures.items():
        numbers = [number for _, other in above if (number := _number(other.get(name))) is not None]
        totals = [sum(numbers), fmean(numbers)] if numbers else []
        if str(value).startswith("=") or any(abs((_number(value) or 0) - total) < ROUNDING for total in totals):
            return True
    return not figures


def _number(value: object) -> float | None:
    try:
        return float(re.sub(r"[$€£%\s]|,(?=\d{3}\b)", "", str(value)).replace(",", "."))
    except ValueError:
        return None


def _is_labelled_total(row: Record, is_at_end: bool) -> bool:
    words = (value for value in row.values() if not (is_blank(value) or _is_figure(value)))
    label = next(words, None)
    found = TOTAL.fullmatch(label.strip()) if isinstance(label, str) else None
    # Anywhere but in front, "Total" may be an answer.
    is_first = found and label == next(value for value in row.values() if not is_blank(value))
    return bool(found and is_first and (is_at_end or found["sub"]) and next(words, None) is None)


def _is_figure(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(FIGURE.fullmatch(value)))


def require_questions(source: str, placed: Sequence[tuple[str, Task]]) -> None:
    """Raise if only some tasks have an empty question. If all do, an environment is taken to ask the questions."""
    empty = [place for place, task in placed if is_blank(task.instruction) and not is_seed(task.metadata)]
    if empty and any(not is_blank(task.instruction) for _, task in placed):
        raise DataError(
            f"{source}, {empty[0]}: {len(empty)} of {len(placed)} tasks ask nothing. Fill them in, or remove them."
        )


def check_answers(source: str, placed: Sequence[tuple[str, Task]], notify: Notify) -> None:
    """Raise if only some tasks of a data source lack an answer, and warn of other answers that seem to be missing.

    A data source without any answers is allowed: an environment or a judge may score it.
    """
    if not (missing := [(place, task) for place, task in placed if is_blank(task.ground_truth)]):
        return
    answered = {(task.data_source, task.get("agent_name")) for _, task in placed if not is_blank(task.ground_truth)}
    # A reward_model says what the answer is, even if that is none.
    gaps = [
        place
        for place, task in missing
        if (task.data_source, task.get("agent_name")) in answered and not task.get("reward_model")
    ]
    if gaps:
        raise DataError(
            f"{source}, {gaps[0]}: {len(gaps)} of {len(placed)} tasks have no answer, where the others have one. Fill "
            "them in or remove them. If they need none, give them a data_source of their own."
        )
    place, task = missing[0]
    columns = [*task.metadata, *(task.get("reward_model") or {})]
    others = [name for name in columns if LIKE_AN_ANSWER.fullmatch(name) and not known_name(name, ANSWER_COLUMNS)]
    start = f"Warning: {len(missing)} of {len(placed)} tasks in {source} have no ground truth, the first in {place}."
    if answered or any(known_name(name, ANSWER_COLUMNS) for name in task.metadata):
        notify(start)
    elif others:
        notify(f"{start} If '{others[0]}' holds it, rename that to ground_truth.")
