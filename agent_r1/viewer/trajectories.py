"""Lists of trajectories, and of the episodes that failed beside them: filtered and sorted."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agent_r1.runs.results import Scores, read_scores
from agent_r1.runs.rollouts import rollouts_name
from agent_r1.viewer.failures import Failure, FailureLog
from agent_r1.viewer.files import ABSENT, SPLITS, RunFiles, read_rows

PAGE = 100
PREVIEW_CHARACTERS = 160
LABELS = {
    "task_id": "task",
    "episode_id": "episode",
    "trajectory_name": "role",
    "termination": "ending",
    "is_correct": "correct",
}
SUMMARY = pa.schema(
    dict.fromkeys(("task", "episode", "role", "ending", "key"), pa.string())
    | {"correct": pa.bool_(), "signal": pa.bool_(), "by_policy": pa.bool_(), "reward": pa.float64()}
    | {"iteration": pa.int32(), "row": pa.int64(), "steps": pa.int32()}
)
"""The schema of a trajectory's summary. `row` is that of its first step in the rollout file.

A failed episode has no steps, and ~row is the offset of its line in errors.jsonl.
"""
ORDERS = {
    "highest": [("reward", "descending")],
    "lowest": [("reward", "ascending")],
    "longest": [("steps", "descending")],
}
FAILED = "failed"
Row = dict[str, Any]


@dataclass(frozen=True)
class Query:
    split: str
    iterations: list[int]
    task: str
    """The task to filter by: a whole id or, where no task has that id, a part of one."""
    role: str
    ending: str
    signal: str
    least: float | None
    most: float | None
    order: str
    page: int


class TrajectoryIndex:
    """A searchable index of a run's trajectories, with a row for each in the files asked for. Texts stay on disk."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self.failures = FailureLog(files)
        self._summaries: dict[str, tuple[object, pa.Table]] = {}

    def iterations(self) -> dict[str, list[int]]:
        """The iterations of each split that have rollouts or failures. One at which a run gave up has only failures."""
        stored, failures = self._files.iterations(), self.failures.catch_up()
        return {split: sorted({*stored[split], *failures.iterations(split)}) for split in SPLITS}

    def summary(self, split: str, iteration: int) -> pa.Table:
        name, failures = rollouts_name(split, iteration), self.failures.catch_up()
        stamp, known = self._files.stamp(name), self._summaries.get(name)
        if stamp == ABSENT and failures.among(split, iteration, ()):
            sampled = SUMMARY.empty_table()
        elif known and known[0] == stamp:
            sampled = known[1]
        else:
            with self._files.parquet(name) as file:
                self._summaries[name] = stamp, (sampled := _summarise(file, iteration))
        failed = failures.among(split, iteration, set(sampled["task"].unique().to_pylist()))
        return pa.concat_tables([sampled, pa.Table.from_pylist(list(map(_failed_row, failed)), SUMMARY)])

    def search(self, query: Query) -> dict[str, Any]:
        if not query.iterations:
            return {"rows": [], "total": 0, "page": 0, "pages": 1, "roles": [], "endings": []}
        table = pa.concat_tables(self.summary(query.split, iteration) for iteration in query.iterations)
        choices = {f"{name}s": sorted(table[name].drop_null().unique().to_pylist()) for name in ("role", "ending")}
        table = _filtered(table, query)
        if query.order in ORDERS:
            table = table.sort_by(ORDERS[query.order])
        pages = paging(len(table), query.page)
        rows = table.slice(pages["page"] * PAGE, PAGE).to_pylist()
        self.add_previews(query.split, rows)
        return {"rows": rows, **pages, **choices}

    def add_previews(self, split: str, rows: list[Row]) -> None:
        """Set each row's `reply` to the start of its trajectory's last reply, or of its error."""
        for row in rows:
            if not row["steps"]:
                row["reply"] = str(self.failure(row)["error"])[:PREVIEW_CHARACTERS]
        sampled = sorted((row for row in rows if row["steps"]), key=itemgetter("iteration"))
        for iteration, members in groupby(sampled, itemgetter("iteration")):
            by_last_step = {row["row"] + row["steps"] - 1: row for row in members}
            with self._files.parquet(rollouts_name(split, iteration)) as file:
                for number, step in read_rows(file, list(by_last_step), ["response_text"]).items():
                    by_last_step[number]["reply"] = (step["response_text"][0].as_py() or "")[:PREVIEW_CHARACTERS]

    def scores(self, iteration: int) -> dict[str, Scores]:
        for name in (rollouts_name("val", iteration), "errors.jsonl"):
            self._files.locate(name)
        return read_scores(self._files.path, iteration)

    def failure(self, row: Row) -> Row:
        return self.failures.details(~row["row"])

    def first_prompts(self, split: str, iteration: int) -> dict[str, str]:
        rows = {row["task"]: row["row"] for row in reversed(self.summary(split, iteration).to_pylist()) if row["steps"]}
        if not rows:
            return {}
        with self._files.parquet(rollouts_name(split, iteration)) as file:
            steps = read_rows(file, list(rows.values()), ["prompt_text"])
        return {task: steps[row]["prompt_text"][0].as_py() for task, row in rows.items()}


def _summarise(file: pq.ParquetFile, iteration: int) -> pa.Table:
    newer = [name for name in ("task_key", "by_policy") if name in file.schema_arrow.names]
    steps = file.read([*LABELS, *newer, "step_index", "reward", "advantage"], use_threads=False)
    starts = np.flatnonzero(steps["step_index"].to_numpy() == 0)
    firsts = steps.take(starts)
    # Not by the rewards: GiGPO, a critic and a teacher all find a signal among equal ones.
    favoured = steps["task_id"].filter(pc.not_equal(steps["advantage"], 0.0))
    columns = {short: firsts[name] for name, short in LABELS.items()} | {
        "key": firsts["task_key"] if "task_key" in newer else pa.nulls(len(starts)),
        "by_policy": firsts["by_policy"] if "by_policy" in newer else np.full(len(starts), True),
        "signal": pc.is_in(firsts["task_id"], favoured.unique()),
        "iteration": np.full(len(starts), iteration),
        "row": starts,
        "steps": np.diff(starts, append=len(steps)),
        "reward": np.add.reduceat(steps["reward"].to_numpy(), starts),
    }
    return pa.table(columns).select(SUMMARY.names).cast(SUMMARY)


def _failed_row(failure: Failure) -> Row:
    names = {name: getattr(failure, name) for name in ("task", "episode", "key", "iteration")}
    return names | {"ending": FAILED, "correct": False, "row": ~failure.offset, "steps": 0}


def _filtered(table: pa.Table, query: Query) -> pa.Table:
    if query.task:
        exact = table.filter(pc.equal(table["task"], query.task))
        table = exact if len(exact) else table.filter(pc.match_substring(table["task"], query.task, ignore_case=True))
    for column, wanted in (("role", query.role), ("ending", query.ending)):
        if wanted:
            table = table.filter(pc.equal(table[column], wanted))
    if query.signal:
        table = table.filter(pc.equal(table["signal"], query.signal == "with"))
    for compare, bound in ((pc.greater_equal, query.least), (pc.less_equal, query.most)):
        if bound is not None:
            # Rounded, so that step rewards of 0.1 and 0.2 make 0.3.
            table = table.filter(compare(pc.round(table["reward"], 9), bound))
    return table


def paging(total: int, page: int) -> dict[str, int]:
    pages = max(1, -(-total // PAGE))
    return {"total": total, "page": min(max(page, 0), pages - 1), "pages": pages}
