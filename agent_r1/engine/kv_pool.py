"""The keys, values and final hidden states of cached tokens, by slot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.engine.attention import BlockVisibility, additive_mask, hidden_states
from agent_r1.engine.network import Network
from agent_r1.engine.sparse_attention import COST_PER_KEY, SparsePaths

BLOCK_PATHS = 32
BLOCK_QUERIES = 256
GROWTH = 1.5

Entry = tuple[np.ndarray, int]
"""A request's path of slots, and how many at its end are new."""


def bytes_per_token(model: Any, dtype: torch.dtype) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (2 * config.num_hidden_layers * heads * head_size + config.hidden_size) * dtype.itemsize


class KVPool:
    """Slots fill from 0 upwards, so no gap is ever unwritten."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self._dtype = dtype
        self._buffers: dict[str, torch.Tensor] = {}

    def grow(self, capacity: int) -> None:
        for name, buffer in self._buffers.items():
            self._buffers[name] = buffer.new_empty(*buffer.shape[:-2], capacity, buffer.shape[-1])
            self._buffers[name][..., : self.capacity, :] = buffer
        self.capacity = capacity

    def write(self, name: str, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store `states`, whose second last dimension runs over the slots, and return the whole buffer."""
        if name not in self._buffers:
            shape = (*states.shape[:-2], self.capacity, states.shape[-1])
            self._buffers[name] = states.new_empty(shape, dtype=self._dtype)
        return self._buffers[name].index_copy_(-2, slots, states.to(self._dtype))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._buffers[name]


class MaskedPasses:
    """Computes new tokens into a pool, on any device."""

    def __init__(self, network: Network, capacity: int) -> None:
        self._network = network
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.pool = KVPool(0, self._network.dtype)

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        visibility = self._visibility(entries)
        # Grown as it fills, the pool fits into the memory that training has freed.
        if (needed := int(visibility.slots.max()) + 1) > self.pool.capacity:
            self.pool.grow(min(self._capacity, math.ceil(GROWTH * needed)))
        hidden = hidden_states(self._network.model.base_model, np.array(tokens), np.array(positions), visibility)
        self.pool.write("hidden", visibility.slots, hidden)

    def _visibility(self, entries: list[Entry]) -> "PoolVisibility | PathVisibility":
        device, paths = self._network.device, [path for path, _ in entries]
        if device.type == "cpu" and self._network.dtype == torch.float32 and all(new == 1 for _, new in entries):
            blocks = (paths[start : start + BLOCK_PATHS] for start in range(0, len(paths), BLOCK_PATHS))
            masked_keys = sum(len(block) * np.count_nonzero(np.bincount(np.concatenate(block))) for block in blocks)
            if masked_keys > COST_PER_KEY * len(paths) * max(map(len, paths)):
                return PathVisibility(self.pool, paths)
        return PoolVisibility(self.pool, entries, device)


class PathVisibility:
    """The last token of each path is new, and reads no key outside it."""

    device = torch.device("cpu")

    def __init__(self, pool: KVPool, paths: list[np.ndarray]) -> None:
        self._pool = pool
        self._paths = SparsePaths(paths)
        self.slots = torch.from_numpy(np.array([path[-1] for path in paths]))

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        keys = self._pool.write(f"key{layer}", self.slots, key)
        return self._paths.attend(query, keys, self._pool.write(f"value{layer}", self.slots, value), scale)


class PoolVisibility(BlockVisibility):
    """New tokens see their paths in the pool."""

    def __init__(self, pool: KVPool, entries: list[Entry], device: torch.device) -> None:
        self.device = device
        self._pool = pool
        self.slots = torch.from_numpy(np.concatenate([path[-new:] for path, new in entries])).to(device)
        self._keys: list[slice | torch.Tensor] = []
        self.masks = [self._plan(block, device) for block in _cut(entries)]

    def _plan(self, block: list[Entry], device: torch.device) -> torch.Tensor:
        keys = np.unique(np.concatenate([path for path, _ in block]))
        if keys[-1] - keys[0] < 1.5 * len(keys):
            # Masking a few foreign slots is cheaper than copying the rest out of the pool.
            self._keys.append(slice(keys[0], keys[-1] + 1))
            keys = np.arange(keys[0], keys[-1] + 1)
        else:
            self._keys.append(torch.from_numpy(keys).to(device))
        visible = np.zeros((sum(new for _, new in block), len(keys)), dtype=bool)
        row = 0
        for path, new in block:
            visible[row : row + new, np.searchsorted(keys, path)] = np.tri(new, len(path), len(path) - new, dtype=bool)
            row += new
        return additive_mask(torch.from_numpy(visible).to(device))

    def blocks(
        self, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        return self._store(f"key{layer}", key), self._store(f"value{layer}", value)

    def _store(self, name: str, states: torch.Tensor) -> list[torch.Tensor]:
        buffer = self._pool.write(name, self.slots, states)
        return [buffer[:, keys] if isinstance(keys, slice) else buffer.index_select(1, keys) for keys in self._keys]


def _cut(entries: list[Entry]) -> list[list[Entry]]:
    blocks: list[list[Entry]] = []
    room = 0
    for path, new in entries:
        while new:
            if room == 0 or len(blocks[-1]) == BLOCK_PATHS:
                blocks.append([])
                room = BLOCK_QUERIES
            taken = min(new, room)
            new -= taken
            room -= taken
            blocks[-1].append((path[: len(path) - new], taken))
    return blocks
