"""Comparing two validations, task by task."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agent_r1.runs.paired import verdicts
from agent_r1.viewer.trajectories import PAGE, Row, TrajectoryIndex, paging

CHANGES = ("gained", "lost", "unsolved", "kept")
NO_VERDICT = "no verdict"


@dataclass(frozen=True)
class Validation:
    index: TrajectoryIndex
    iteration: int

    def tasks(self) -> dict[str, Row]:
        """Each task's first episode, by the policy's last trajectory, and how its attempts went."""
        episodes: dict[str, dict[str, Row]] = defaultdict(dict)
        for row in self.index.summary("val", self.iteration).to_pylist():
            if row["by_policy"] or row["episode"] not in episodes[row["task"]]:
                episodes[row["task"]][row["episode"]] = row
        return {task: _summary(list(own.values())) for task, own in episodes.items()}


def _summary(attempts: list[Row]) -> Row:
    """A task's first attempt, with the accuracy, mean reward and verdicts of all. A failed one's verdict is None."""
    marks = [(NO_VERDICT if row["correct"] is None else row["correct"]) if row["steps"] else None for row in attempts]
    rewards = [row["reward"] for row in attempts if row["steps"]]
    return attempts[0] | {
        "accuracy": None if NO_VERDICT in marks else fmean(map(bool, marks)),
        "mean_reward": fmean(rewards) if rewards else None,
        "attempts": marks,
    }


def compare(before: Validation, after: Validation, change: str, task: str, page: int) -> dict[str, Any]:
    """A page of the tasks that both validations have, with how each changed. Those that changed come first."""
    old, new = before.tasks(), after.tasks()
    # Keys of format version 1 have another length, and none of them equals a later one.
    lengths = {len(row["key"] or "") for side in (old, new) for row in side.values()}
    matched = _by_content(old, new) if len(lengths) == 1 and all(lengths) else _by_id(old, new, before, after)
    pairs: list[Row] = [{"task": a["task"], "before": a, "after": b, "change": _change(a, b)} for a, b in matched]
    counts, unpaired = Counter(pair["change"] for pair in pairs), len(old) + len(new) - 2 * len(pairs)
    exact = [pair for pair in pairs if task in (pair["task"], pair["after"]["task"])]
    pairs = exact or [pair for pair in pairs if task.lower() in pair["task"].lower()]
    pairs = [pair for kind in CHANGES for pair in pairs if pair["change"] == kind and change in ("", kind)]
    pages = paging(len(pairs), page)
    rows = pairs[pages["page"] * PAGE :][:PAGE]
    for validation, side in ((before, "before"), (after, "after")):
        validation.index.add_previews("val", [pair[side] for pair in rows])
    said = verdicts(before.index.scores(before.iteration), after.index.scores(after.iteration))
    sentences = [f"{source}: " * (len(said) > 1) + sentence for source, sentence in said.items()]
    return {
        "rows": rows,
        **pages,
        "verdicts": sentences,
        "counts": {kind: counts[kind] for kind in CHANGES},
        "unpaired": unpaired,
    }


def _by_content(old: dict[str, Row], new: dict[str, Row]) -> Iterator[tuple[Row, Row]]:
    """Pair tasks by their keys. An id is only a file's name and a row's place, so it only decides among equal keys."""
    unmoved = {task for task in old.keys() & new.keys() if old[task]["key"] == new[task]["key"]}
    moved: dict[str, list[Row]] = defaultdict(list)
    for row in reversed(new.values()):
        if row["task"] not in unmoved:
            moved[row["key"]].append(row)
    for task, row in old.items():
        if task in unmoved or moved[row["key"]]:
            yield row, new[task] if task in unmoved else moved[row["key"]].pop()


def _by_id(old: dict[str, Row], new: dict[str, Row], *sides: Validation) -> list[tuple[Row, Row]]:
    """Pair tasks whose keys cannot be compared. The same id counts only with the same first prompt."""
    pairs = [(row, new[task]) for task, row in old.items() if task in new]
    if sides[0].index is sides[1].index and not any(row["key"] for row in new.values()):
        return pairs
    first, second = (side.index.first_prompts("val", side.iteration) for side in sides)
    return [pair for pair in pairs if first.get(pair[0]["task"], 0) == second.get(pair[0]["task"], 1)]


def _change(before: Row, after: Row) -> str:
    if before["accuracy"] is None or after["accuracy"] is None:
        old, new = (-math.inf if side["mean_reward"] is None else side["mean_reward"] for side in (before, after))
        return "kept" if math.isclose(old, new) else "gained" if new > old else "lost"
    if after["accuracy"] == before["accuracy"]:
        return "kept" if after["accuracy"] else "unsolved"
    return "gained" if after["accuracy"] > before["accuracy"] else "lost"
