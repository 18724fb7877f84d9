"""Distributing steps among verl's ranks, as prefix trees or as sequences."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from agent_r1.backends.merging import MergedRow
from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.chains import chains, shared_length
from agent_r1.engine.images import images_in
from agent_r1.engine.tree_pass import TreeBatch, inputs_of
from agent_r1.images import Image

COLUMNS = {"input_ids": "tokens", "position_ids": "positions"} | {
    name: name for name in ("subtree_ends", "labels", "predictors")
}
"""A tree's arrays, by their names in verl's batch."""


@dataclass(frozen=True)
class TreeRow(MergedRow):
    """A prefix tree as one row, which takes one forward pass. A step's targets index the tree's labels."""

    tree: TreeBatch
    images: tuple[Image, ...] = ()
    """Those of its tokens, which so reach the rank's process."""

    @classmethod
    def of(cls, steps: dict[int, TrainingSample]) -> "TreeRow":
        tree = TreeBatch.of(list(steps.values()))
        spans = pairwise(np.cumsum([0, *(len(row.targets) for row in steps.values())]))
        own = {index: TrainingSample(tree.labels, np.arange(*next(spans)), row.fields) for index, row in steps.items()}
        return cls(tree.tokens, own, tree, tuple(images_in(tree.tokens)))


FILLER = MergedRow(np.zeros(2, dtype=np.int32), {})
TREE_FILLER = replace(TreeRow.of({0: TrainingSample(np.zeros(3, dtype=np.int32), np.array([1, 2]), {})}), steps={})


def trees(rows: Sequence[TrainingSample], ranks: int, max_tokens: int, max_leaves: int | None = None) -> list[TreeRow]:
    """Pack rows into trees of even size, for the fewest rounds of passes. A round lasts as long as its largest tree."""
    inputs = inputs_of(rows)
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
    """Split rows among ranks: equally many each, since they take every pass together, and about equal in tokens."""
    padded = filled(sorted(rows, key=lambda row: -len(row.tokens)), ranks, filler)
    rounds = [padded[start : start + ranks] for start in range(0, len(padded), ranks)]
    return [[dealt[-1 - rank if number % 2 else rank] for number, dealt in enumerate(rounds)] for rank in range(ranks)]


def filled(rows: Sequence[MergedRow], multiple: int, filler: MergedRow = FILLER) -> list[MergedRow]:
    """Pad the rows with fillers to a nonzero multiple of `multiple`: the optimizer steps even if no row has a loss."""
    return [*rows, *[filler] * (-len(rows) % multiple if rows else multiple)]
