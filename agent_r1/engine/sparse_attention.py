"""Attention for a decoding step on the CPU, in which each new token reads only its own path in the pool.

A masked block scores each query against all its neighbours' keys too. Once replies are long, that is most of the work.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from agent_r1.engine.attention import Scoring, soft_cap, softmax_with_sinks

COST_PER_KEY = 5
"""The cost of a key that is looked up by its slot, in keys of a masked block."""

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta state", module=__name__)


class SparsePaths:
    """Sparse attention over each token's own path, built once per forward pass so that layers share the indices."""

    def __init__(self, paths: Sequence[np.ndarray]) -> None:
        self._real = np.arange(max(map(len, paths))) < np.array([len(path) for path in paths])[:, None]
        # Shorter paths are filled up with a slot that is written, and gets the weight 0.
        self._slots: np.ndarray = np.full(self._real.shape, paths[0][0])
        self._slots[self._real] = np.concatenate([np.sort(path) for path in paths])
        self._shape: tuple[int, int, int] | None = None

    def attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """One layer's attention over the pool, from (heads, tokens, head size) to (tokens, heads, head size)."""
        heads, tokens, size = query.shape
        key_heads, capacity, _ = keys.shape
        if self._shape != (heads, key_heads, capacity):
            self._index(heads, key_heads, capacity)
        # The heads that share a path's keys are neighbours, and so find them in the processor's cache.
        rows = query.unflatten(0, (key_heads, -1)).transpose(1, 2).reshape(-1, size)
        scores = torch.sparse.sampled_addmm(
            self._pattern, rows, keys.flatten(0, 1).T, beta=0, alpha=scoring.scale
        ).values()
        scores = soft_cap(scores, scoring.cap)
        if self._places is not None:
            scores = scores.new_full((self._columns.numel(),), -torch.inf).index_copy_(0, self._places, scores)
        sinks = None if scoring.sinks is None else scoring.sinks.view(key_heads, 1, -1, 1)
        weights = softmax_with_sinks(scores.view(key_heads, tokens, heads // key_heads, -1), sinks).flatten(0, 2)
        mixed = embedding_bag(self._columns, values.flatten(0, 1), per_sample_weights=weights, mode="sum")
        return mixed.view(key_heads, tokens, -1).transpose(0, 1).reshape(tokens, heads, -1)

    def _index(self, heads: int, key_heads: int, capacity: int) -> None:
        self._shape = heads, key_heads, capacity
        tokens, longest = self._slots.shape
        shape = key_heads, tokens, heads // key_heads, longest
        columns = self._slots[:, None] + capacity * np.arange(key_heads)[:, None, None, None]
        columns, real = (np.broadcast_to(each, shape).flatten() for each in (columns, self._real[:, None]))
        self._columns = torch.from_numpy(columns).view(-1, longest)
        self._places = None if self._real.all() else torch.from_numpy(np.flatnonzero(real))
        starts = np.concatenate([[0], real.reshape(-1, longest).sum(-1).cumsum()])
        self._pattern = torch.sparse_csr_tensor(
            torch.from_numpy(starts),
            torch.from_numpy(columns[real]),
            torch.zeros(starts[-1]),
            (heads * tokens, key_heads * capacity),
            check_invariants=False,
        )
