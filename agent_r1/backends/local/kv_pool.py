"""The keys, values and final hidden states of cached tokens, by slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.backends.local.attention import additive_mask

BLOCK_PATHS = {"cpu": 32, "cuda": 256}
BLOCK_QUERIES = {"cpu": 256, "cuda": 1024}


def bytes_per_token(model: Any, dtype: torch.dtype) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (2 * config.num_hidden_layers * heads * head_size + config.hidden_size) * dtype.itemsize


class KVPool:
    """Buffers are allocated whole at their first use. Slots fill from 0 upwards, so no gap is ever unwritten."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self._capacity = capacity
        self._dtype = dtype
        self._buffers: dict[str, torch.Tensor] = {}

    def write(self, name: str, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store `states`, whose second last dimension runs over the slots, and return the whole buffer."""
        if name not in self._buffers:
            shape = (*states.shape[:-2], self._capacity, states.shape[-1])
            self._buffers[name] = states.new_empty(shape, dtype=self._dtype)
        return self._buffers[name].index_copy_(-2, slots, states.to(self._dtype))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._buffers[name]


class PoolVisibility:
    """New tokens see their paths in the pool. Each entry is a path of slots, and how many at its end are new."""

    def __init__(self, pool: KVPool, entries: list[tuple[np.ndarray, int]], device: torch.device) -> None:
        self._pool = pool
        self.slots = torch.from_numpy(np.concatenate([path[-new:] for path, new in entries])).to(device)
        self._keys: list[slice | torch.Tensor] = []
        self.masks: Sequence[torch.Tensor] = [self._plan(block, device) for block in _cut(entries, device.type)]

    def _plan(self, block: list[tuple[np.ndarray, int]], device: torch.device) -> torch.Tensor:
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
        return additive_mask(visible, device)

    def blocks(
        self, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        return self._store(f"key{layer}", key), self._store(f"value{layer}", value)

    def _store(self, name: str, states: torch.Tensor) -> list[torch.Tensor]:
        buffer = self._pool.write(name, self.slots, states)
        return [buffer[:, keys] if isinstance(keys, slice) else buffer.index_select(1, keys) for keys in self._keys]


def _cut(entries: list[tuple[np.ndarray, int]], device_type: str) -> list[list[tuple[np.ndarray, int]]]:
    blocks: list[list[tuple[np.ndarray, int]]] = []
    room = 0
    for path, new in entries:
        while new:
            if room == 0 or len(blocks[-1]) == BLOCK_PATHS[device_type]:
                blocks.append([])
                room = BLOCK_QUERIES[device_type]
            taken = min(new, room)
            new -= taken
            room -= taken
            blocks[-1].append((path[: len(path) - new], taken))
    return blocks
