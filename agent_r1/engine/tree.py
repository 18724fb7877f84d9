"""Packing rows into prefix trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch

from agent_r1.engine.attention import Scoring, additive_mask, attend_blocks, compute_dtype
from agent_r1.engine.chains import chains, shared_length

MIN_BLOCK_QUERIES = {"cpu": 128, "cuda": 2048}
BLOCKS_PER_DEPTH = 4
SHARED_PREFIX_MARGIN = 1.5
"""How far a tree may exceed the token budget, as a multiple of its shared prefix.

A prompt that fills the budget by itself would otherwise be computed again for every reply.
"""


@dataclass(frozen=True)
class PrefixTree:
    """A token tree in depth-first order: node i is an ancestor of node j, or j itself, if i <= j < subtree_ends[i]."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    paths: dict[int, np.ndarray]
    """The nodes of each sequence in this tree, by the sequence's index in the batch."""


def pack(sequences: Sequence[np.ndarray], max_tokens: int) -> Iterator[PrefixTree]:
    """Trees of at most `max_tokens` nodes, unless one sequence, or a shared prefix and its margin, is longer."""
    return (_build(sequences, members) for members in tree_members(sequences, max_tokens))


def tree_members(sequences: Sequence[np.ndarray], max_tokens: int) -> Iterator[list[int]]:
    members: list[int] = []
    size = 0
    for chain in chains(sequences):
        leaf = sequences[chain[-1]]
        shared = shared_length(sequences[members[-1]], leaf) if members else 0
        added = len(leaf) - shared
        if members and size + added > max(max_tokens, SHARED_PREFIX_MARGIN * shared):
            yield members
            members, size, added = [], 0, len(leaf)
        members += chain
        size += added
    if members:
        yield members


def _build(sequences: Sequence[np.ndarray], members: list[int]) -> PrefixTree:
    tokens, positions, leaves = [], [], []
    paths: dict[int, np.ndarray] = {}
    previous = path = np.empty(0, dtype=np.int64)
    size = 0
    waiting: list[int] = []
    for index, following in zip_longest(members, members[1:]):
        sequence = sequences[index]
        waiting.append(index)
        if following is not None and shared_length(sequence, sequences[following]) == len(sequence):
            continue
        shared = shared_length(previous, sequence)
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        path = np.concatenate([path[:shared], size + np.arange(len(sequence) - shared)])
        # Those that this sequence extends get views of its path.
        paths.update((each, path[: len(sequences[each])]) for each in waiting)
        leaves.append(path)
        waiting = []
        size += len(sequence) - shared
        previous = sequence
    subtree_ends = np.empty(size, dtype=np.int64)
    for path in leaves:
        subtree_ends[path] = path[-1] + 1
    return PrefixTree(np.concatenate(tokens), np.concatenate(positions), subtree_ends, paths)


class TreeAttention:
    """Attention over a prefix tree, in which each node sees its ancestors and itself, and on to its `horizons`."""

    def __init__(self, tree: PrefixTree, device: torch.device, horizons: np.ndarray | None = None) -> None:
        self._horizons = np.arange(len(tree.tokens)) if horizons is None else horizons
        self.device = device
        self._tree = tree
        self._depth = int(tree.positions.max()) + 1
        self._blocks: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        window = min(scoring.window or self._depth, self._depth)
        if window not in self._blocks:
            self._blocks[window] = self._plan(window)
        nodes, masks = self._blocks[window]
        dtype, sizes = compute_dtype(self.device), [mask.shape[1] for mask in masks]
        keys, values = (
            states.to(dtype).transpose(0, 1).index_select(0, nodes).transpose(0, 1).split(sizes, dim=1)
            for states in (key, value)
        )
        return attend_blocks(query, keys, values, masks, scoring)

    def _plan(self, window: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The keys of all blocks, end to end, and each block's mask."""
        tree, size = self._tree, len(self._tree.tokens)
        # Every block copies its ancestors' keys, so deep trees take larger blocks to keep those copies few.
        block_size = max(MIN_BLOCK_QUERIES[self.device.type], window // BLOCKS_PER_DEPTH)
        spans = [(start, min(start + block_size, size)) for start in range(0, size, block_size)]
        keys = [
            np.flatnonzero(
                (tree.subtree_ends[:last] > start) & (tree.positions[:last] > tree.positions[start:end].min() - window)
            )
            for start, end in spans
            for last in [self._horizons[end - 1] + 1]
        ]
        nodes, subtree_ends, positions, horizons = (
            torch.from_numpy(array).to(self.device)
            for array in (np.concatenate(keys), tree.subtree_ends, tree.positions, self._horizons)
        )
        masks = []
        for (start, end), seen in zip(spans, nodes.split([len(block) for block in keys]), strict=True):
            queries = torch.arange(start, end, device=self.device)[:, None]
            visible = (seen <= horizons[queries]) & (queries < subtree_ends[seen])
            if window < self._depth:
                visible &= positions[seen] > positions[queries] - window
            masks.append(additive_mask(visible))
        return nodes, masks
