"""Packing rows into prefix trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from agent_r1.engine.attention import BlockVisibility, additive_mask
from agent_r1.engine.chains import chains, shared_length

MIN_BLOCK_QUERIES = {"cpu": 128, "cuda": 2048}
BLOCKS_PER_DEPTH = 4
SHARED_PREFIX_MARGIN = 1.5
"""A prompt that fills the budget by itself would otherwise be computed again for every reply."""


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order: node i is an ancestor of node j, or j itself, when i <= j < subtree_ends[i]."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    paths: dict[int, np.ndarray]
    """The nodes of each sequence in this tree, by the sequence's index in the batch."""


def pack(sequences: Sequence[np.ndarray], max_tokens: int) -> Iterator[PrefixTree]:
    """Trees of at most `max_tokens` nodes, unless one sequence, or a shared prefix and its margin, is longer."""
    members: list[int] = []
    size = 0
    for chain in chains(sequences):
        leaf = sequences[chain[-1]]
        shared = shared_length(sequences[members[-1]], leaf) if members else 0
        added = len(leaf) - shared
        if members and size + added > max(max_tokens, SHARED_PREFIX_MARGIN * shared):
            yield _build(sequences, members)
            members, size, added = [], 0, len(leaf)
        members += chain
        size += added
    if members:
        yield _build(sequences, members)


def _build(sequences: Sequence[np.ndarray], members: list[int]) -> PrefixTree:
    tokens, positions, paths = [], [], {}
    previous = path = np.empty(0, dtype=np.int64)
    size = 0
    for index in members:
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        path = paths[index] = np.concatenate([path[:shared], size + np.arange(len(sequence) - shared)])
        size += len(sequence) - shared
        previous = sequence
    subtree_ends = np.empty(size, dtype=np.int64)
    for path in paths.values():
        subtree_ends[path] = path[-1] + 1
    return PrefixTree(np.concatenate(tokens), np.concatenate(positions), subtree_ends, paths)


class TreeVisibility(BlockVisibility):
    """Each node sees its ancestors and itself."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.device = device
        # Every block copies its ancestors' keys, so deep trees take larger blocks to keep those copies few.
        block_size = max(MIN_BLOCK_QUERIES[device.type], int(tree.positions.max()) // BLOCKS_PER_DEPTH)
        size = len(tree.tokens)
        spans = [(start, min(start + block_size, size)) for start in range(0, size, block_size)]
        keys = [np.flatnonzero(tree.subtree_ends[:end] > start) for start, end in spans]
        self._sizes = [len(block) for block in keys]
        self._keys = torch.from_numpy(np.concatenate(keys)).to(device)
        subtree_ends = torch.from_numpy(tree.subtree_ends).to(device)
        masks = []
        for (start, end), seen in zip(spans, self._keys.split(self._sizes), strict=True):
            queries = torch.arange(start, end, device=device)[:, None]
            masks.append(additive_mask((seen <= queries) & (queries < subtree_ends[seen])))
        self.masks = masks

    def blocks(
        self, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        return self._gather(key), self._gather(value)

    def _gather(self, states: torch.Tensor) -> Sequence[torch.Tensor]:
        return states.transpose(0, 1).index_select(0, self._keys).transpose(0, 1).split(self._sizes, dim=1)
