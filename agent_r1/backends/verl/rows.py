"""Sharing steps out among verl's ranks, as prefix trees or as sequences."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from agent_r1.backends.merging import MergedRow
from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.chains import chains, shared_length
from agent_r1.engine.tree import pack


def _inputs(rows: Sequence[TrainingSample]) -> list[np.ndarray]:
    return [row.tokens[: row.targets[-1]] for row in rows]


@dataclass(frozen=True)
class TreeRow(MergedRow):
    """One pass. A fork has several next tokens, so `labels` lists them, and a step's targets index that list."""

    positions: np.ndarray
    subtree_ends: np.ndarray
    labels: np.ndarray
    predictors: np.ndarray
    """The node that predicts each label."""

    @classmethod
    def of(cls, steps: dict[int, TrainingSample]) -> "TreeRow":
        rows = list(steps.values())
        (tree,) = pack(_inputs(rows), sys.maxsize)
        labels = np.concatenate([row.tokens[row.targets] for row in rows])
        predictors = np.concatenate([tree.paths[number][row.targets - 1] for number, row in enumerate(rows)])
        spans = pairwise(np.cumsum([0, *(len(row.targets) for row in rows)]))
        own = {index: TrainingSample(labels, np.arange(*next(spans)), row.fields) for index, row in steps.items()}
        return cls(tree.tokens, own, tree.positions, tree.subtree_ends, labels, predictors)


FILLER = MergedRow(np.zeros(2, dtype=np.int32), {})
TREE_FILLER = replace(TreeRow.of({0: TrainingSample(np.zeros(3, dtype=np.int32), np.array([1, 2]), {})}), steps={})


def trees(rows: Sequence[TrainingSample], ranks: int, max_tokens: int, max_leaves: int | None = None) -> list[TreeRow]:
    """As few rounds of passes as the limit allows, and even trees, since a round lasts as long as its largest."""
    inputs = _inputs(rows)
    found = list(chains(inputs))
    leaves = [inputs[chain[-1]] for chain in found]
    shared = [0, *(shared_length(*pair) for pair in pairwise(leaves))]

    def starts(budget: int) -> list[int]:
        firsts: list[int] = []
        size = 0
        for number, leaf in enumerate(leaves):
            size += len(leaf) - shared[number]
            if not firsts or size > budget or number - firsts[-1] == max_leaves:
                firsts.append(number)
                size = len(leaf)
        return firsts

    limit = sum(map(len, leaves)) if max_leaves else max_tokens
    passes = -(-len(starts(limit)) // ranks) * ranks
    tightest = bisect_left(range(limit), True, key=lambda budget: len(starts(budget)) <= passes)
    return [
        TreeRow.of({index: rows[index] for chain in found[start:end] for index in chain})
        for start, end in pairwise([*starts(tightest), len(found)])
    ]


def deal(rows: Sequence[MergedRow], ranks: int, filler: MergedRow = FILLER) -> list[list[MergedRow]]:
    """Equally many rows for each rank, since they take every pass together, and about equally many tokens."""
    padded = filled(sorted(rows, key=lambda row: -len(row.tokens)), ranks, filler)
    rounds = [padded[start : start + ranks] for start in range(0, len(padded), ranks)]
    return [[dealt[-1 - rank if number % 2 else rank] for number, dealt in enumerate(rounds)] for rank in range(ranks)]


def filled(rows: Sequence[MergedRow], multiple: int, filler: MergedRow = FILLER) -> list[MergedRow]:
    """A whole number of `multiple`s, and at least one: the optimizer steps even when no row has a loss."""
    return [*rows, *[filler] * (-len(rows) % multiple if rows else multiple)]
