"""Lists of trajectories: filtered, sorted, and paired between two validations."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agent_r1.viewer.failures import failed_attempts
from agent_r1.viewer.files import RunFiles, Stamp, read_rows, rollout_name

PAGE = 100
PREVIEW_CHARACTERS = 160
LABELS = {
    "task_id": "task",
    "episode_id": "episode",
    "trajectory_name": "role",
    "termination": "ending",
    "is_correct": "correct",
}
ORDERS = {
    "highest": [("reward", "descending")],
    "lowest": [("reward", "ascending")],
    "longest": [("steps", "descending")],
}
CHANGES = ("gained", "lost", "unsolved", "kept")


@dataclass(frozen=True)
class Query:
    split: str
    iterations: list[int]
    task: str
    """A whole id or, where no task has that id, a part of one."""
    role: str
    ending: str
    least: float | None
    most: float | None
    order: str
    page: int


class TrajectoryIndex:
    """Keeps a row per trajectory of each file that was asked for. Texts stay on disk."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._summaries: dict[str, tuple[Stamp, pa.Table]] = {}

    def summary(self, split: str, iteration: int) -> pa.Table:
        """`row` is that of the trajectory's first step in the file."""
        name = rollout_name(split, iteration)
        stamp, known = self._files.stamp(name), self._summaries.get(name)
        if known is None or known[0] != stamp:
            with self._files.parquet(name) as file:
                steps = file.read([*LABELS, "step_index", "reward"], use_threads=False)
                known = self._summaries[name] = stamp, _summarise(steps, iteration)
        return known[1]

    def search(self, query: Query) -> dict[str, Any]:
        if not query.iterations:
            return {"rows": [], "total": 0, "page": 0, "pages": 1, "roles": [], "endings": []}
        table = pa.concat_tables(self.summary(query.split, iteration) for iteration in query.iterations)
        choices = {f"{name}s": sorted(table[name].unique().to_pylist()) for name in ("role", "ending")}
        table = _filtered(table, query)
        if query.order in ORDERS:
            table = table.sort_by(ORDERS[query.order])
        paging = _paging(len(table), query.page)
        rows = table.slice(paging["page"] * PAGE, PAGE).to_pylist()
        self.add_previews(query.split, rows)
        return {"rows": rows, **paging, **choices}

    def add_previews(self, split: str, rows: list[dict[str, Any]]) -> None:
        """The start of each trajectory's last reply."""
        for iteration, members in groupby(sorted(rows, key=itemgetter("iteration")), itemgetter("iteration")):
            by_last_step = {row["row"] + row["steps"] - 1: row for row in members}
            with self._files.parquet(rollout_name(split, iteration)) as file:
                for number, step in read_rows(file, list(by_last_step), ["response_text"]).items():
                    by_last_step[number]["reply"] = (step["response_text"][0].as_py() or "")[:PREVIEW_CHARACTERS]

    def validation_tasks(self, iteration: int) -> dict[str, dict[str, Any]]:
        """Each task's first episode, by its last trajectory, and the share of its episodes that were correct."""
        episodes: dict[str, dict[str, dict[str, Any]]] = {}
        for row in self.summary("val", iteration).to_pylist():
            episodes.setdefault(row["task"], {})[row["episode"]] = row
        failed = failed_attempts(self._files, iteration)
        return {
            task: next(iter(own.values()))
            | {"accuracy": sum(row["correct"] for row in own.values()) / (len(own) + failed[task])}
            for task, own in episodes.items()
        }


def _summarise(steps: pa.Table, iteration: int) -> pa.Table:
    starts = np.flatnonzero(steps["step_index"].to_numpy() == 0)
    firsts = steps.select(list(LABELS)).take(starts)
    numbers = {
        "iteration": np.full(len(starts), iteration, np.int32),
        "row": starts.astype(np.int32),
        "steps": np.diff(starts, append=len(steps)).astype(np.int32),
        "reward": np.add.reduceat(steps["reward"].to_numpy(), starts),
    }
    return pa.table({short: firsts[name] for name, short in LABELS.items()} | numbers)


def _filtered(table: pa.Table, query: Query) -> pa.Table:
    if query.task:
        exact = table.filter(pc.equal(table["task"], query.task))
        table = exact if len(exact) else table.filter(pc.match_substring(table["task"], query.task, ignore_case=True))
    for column, wanted in (("role", query.role), ("ending", query.ending)):
        if wanted:
            table = table.filter(pc.equal(table[column], wanted))
    for compare, bound in ((pc.greater_equal, query.least), (pc.less_equal, query.most)):
        if bound is not None:
            # Rounded, so that step rewards of 0.1 and 0.2 make 0.3.
            table = table.filter(compare(pc.round(table["reward"], 9), bound))
    return table


def _paging(total: int, page: int) -> dict[str, int]:
    pages = max(1, -(-total // PAGE))
    return {"total": total, "page": min(max(page, 0), pages - 1), "pages": pages}


Validation = tuple[TrajectoryIndex, int]


def compare(before: Validation, after: Validation, change: str, task: str, page: int) -> dict[str, Any]:
    """The tasks that both validations finished, those that changed first."""
    old, new = (index.validation_tasks(iteration) for index, iteration in (before, after))
    pairs: list[dict[str, Any]] = [
        {"task": name, "before": old[name], "after": new[name], "change": _change(old[name], new[name])}
        for name in old
        if name in new
    ]
    counts = Counter(pair["change"] for pair in pairs)
    exact = [pair for pair in pairs if pair["task"] == task]
    pairs = exact or [pair for pair in pairs if task.lower() in pair["task"].lower()]
    pairs = [pair for kind in CHANGES for pair in pairs if pair["change"] == kind and change in ("", kind)]
    paging = _paging(len(pairs), page)
    rows = pairs[paging["page"] * PAGE :][:PAGE]
    for (index, _), side in ((before, "before"), (after, "after")):
        index.add_previews("val", [pair[side] for pair in rows])
    unpaired = len(old.keys() ^ new.keys())
    return {"rows": rows, **paging, "counts": {kind: counts[kind] for kind in CHANGES}, "unpaired": unpaired}


def _change(before: dict[str, Any], after: dict[str, Any]) -> str:
    if after["accuracy"] == before["accuracy"]:
        return "kept" if after["accuracy"] else "unsolved"
    return "gained" if after["accuracy"] > before["accuracy"] else "lost"
