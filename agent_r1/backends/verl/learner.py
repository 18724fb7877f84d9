"""A model that is sharded over the ranks, as one learner."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agent_r1.backends.merging import MergedRow, merge
from agent_r1.backends.protocols.learner import Loss, TrainingSample, UpdateResult
from agent_r1.backends.verl.rows import TREE_FILLER, deal, trees
from agent_r1.errors import Notify

CallRanks = Callable[[str, list[tuple[Any, ...]]], list[Any]]
"""Runs a method of every rank's worker, each with its own arguments."""


@dataclass(frozen=True)
class Layout:
    """How one model on one rank takes its rows."""

    place: int
    """The rank's index among the data-parallel ranks."""
    ranks: int
    limits: dict[str, tuple[int, int | None]]
    """By the worker's method, the limit of a pass: a token budget, and a row count that replaces it if given."""
    tree_obstacle: str | None
    packs_rows: bool


@dataclass
class ShardedLearner:
    role: str
    call: CallRanks
    layouts: list[Layout]
    with_entropy: bool = False
    tokens_computed: int = 0

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        bare = [TrainingSample(row.tokens, row.targets, {}) for row in rows]
        scores = {index: values for share in self._call("score", bare) for index, values in share.items()}
        return [scores[index] for index in range(len(rows))]

    def update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        reports = [report for report in self._call("learn", rows, loss, lr, self.with_entropy) if report]
        metrics: dict[str, float] = defaultdict(float)
        for _, shares in reports:
            for name, share in shares.items():
                metrics[name] += share
        return UpdateResult(metrics.pop("loss", 0.0), reports[0][0], dict(metrics))

    def _call(self, method: str, rows: Sequence[TrainingSample], *args: Any) -> list[Any]:
        layout = self.layouts[0]
        merged: Sequence[MergedRow]
        if layout.tree_obstacle and not any(row.tokens.min() < 0 for row in rows):
            merged = merge(rows, with_last_target=self.role != "critic")
            shares = deal(merged, layout.ranks)
        else:
            # verl's own rows cannot take keyed ids. A tree with one leaf needs no tree attention.
            merged = trees(rows, layout.ranks, *((0, 1) if layout.tree_obstacle else layout.limits[method]))
            shares = deal(merged, layout.ranks, TREE_FILLER)
        self.tokens_computed += sum(len(row.tokens) for row in merged)
        return self.call(method, [(shares[each.place], self.role, *args) for each in self.layouts])


def make_learners(
    call: CallRanks, layouts: list[dict[str, Layout]], with_entropy: bool, notify: Notify
) -> dict[str, ShardedLearner]:
    """A learner for each role, with a warning if it cannot use a tree. `layouts` has each rank's `build` result."""
    for role, layout in layouts[0].items():
        obstacle = layout.tree_obstacle
        if obstacle and (role != "reference" or obstacle != layouts[0]["policy"].tree_obstacle):
            rows = "packed" if layout.packs_rows else "padded"
            notify(f"The {role} takes {rows} rows, which is slower than a prefix tree, because {obstacle}.")
    return {
        role: ShardedLearner(role, call, [rank[role] for rank in layouts], with_entropy and role == "policy")
        for role in layouts[0]
    }
