"""The keys, values and final hidden states of cached tokens, by slot."""

import math

import numpy as np
import torch

from agent_r1.engine.attention import Scoring, additive_mask, attend_blocks, hidden_states, stays_in_float32
from agent_r1.engine.drafter import MAX_DRAFT
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.sparse_attention import COST_PER_KEY, SparsePaths

BLOCK_QUERIES = 256
COST_PER_BLOCK = 1300
COST_OF_READING = 5
"""The cost of reading each key of a block. Costs are counted in scores of one query against one key."""
GROWTH = 1.5

Entry = tuple[np.ndarray, int]
"""A request's path of slots, and how many at its end are new."""


@torch.inference_mode()
def bytes_per_token(runner: ModelRunner) -> int:
    """The cache's bytes per token, measured by a pass: heads may differ between layers, or from the config."""
    passes = MaskedForwardRunner(runner, 1)
    with runner.autocast():
        passes.run([(np.zeros(1, dtype=np.int64), 1)], [0], [0])
    return passes.pool.nbytes


class KVPool:
    """Named buffers with a row per cache slot. Slots fill from 0 upwards, so no gap is ever unwritten."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self.dtype = dtype
        self._buffers: dict[str, torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def grow(self, capacity: int) -> None:
        for name, buffer in self._buffers.items():
            self._buffers[name] = buffer.new_empty(*buffer.shape[:-2], capacity, buffer.shape[-1])
            self._buffers[name][..., : self.capacity, :] = buffer
        self.capacity = capacity

    def write(self, name: str, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store `states`, whose second last dimension runs over the slots, and return the whole buffer."""
        if name not in self._buffers:
            shape = (*states.shape[:-2], self.capacity, states.shape[-1])
            self._buffers[name] = states.new_empty(shape, dtype=self.dtype)
        return self._buffers[name].index_copy_(-2, slots, states.to(self.dtype))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._buffers[name]


class MaskedForwardRunner:
    """Computes new tokens into a pool, on any device."""

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        self._runner = runner
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.pool = KVPool(0, torch.float32 if stays_in_float32(self._runner.device) else self._runner.dtype)

    def make_room(self, entries: list[Entry]) -> None:
        # Grown as it fills, the pool fits into the memory that training has freed.
        if (needed := int(np.concatenate([path[-new:] for path, new in entries]).max()) + 1) > self.pool.capacity:
            self.pool.grow(min(self._capacity, math.ceil(GROWTH * needed)))

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        self.make_room(entries)
        attention_metadata = PoolAttention(self.pool, entries, self._runner)
        hidden = hidden_states(self._runner.model.base_model, np.array(tokens), np.array(positions), attention_metadata)
        self.pool.write("hidden", attention_metadata.slots, hidden)


class PoolAttention:
    """Attention for one pass, in which each new token sees its own path in the pool."""

    def __init__(self, pool: KVPool, entries: list[Entry], runner: ModelRunner) -> None:
        self.device = runner.device
        self._pool = pool
        self._entries = entries
        self._depth = max(len(path) for path, _ in entries)
        self.slots = torch.from_numpy(np.concatenate([path[-new:] for path, new in entries])).to(self.device)
        self._may_be_sparse = self.device.type == "cpu" and pool.dtype == torch.float32
        self._readers: dict[int, list[tuple[SparsePaths | MaskedPaths, int]]] = {}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        window = min(scoring.window or self._depth, self._depth)
        if window not in self._readers:
            self._readers[window] = self._choose_readers(window)
        keys = self._pool.write(f"key{layer}", self.slots, key)
        values = self._pool.write(f"value{layer}", self.slots, value)
        readers, sizes = zip(*self._readers[window], strict=True)
        parts = zip(readers, query.to(keys.dtype).split(list(sizes), dim=1), strict=True)
        outputs = [reader.attend(own, keys, values, scoring) for reader, own in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _choose_readers(self, window: int) -> "list[tuple[SparsePaths | MaskedPaths, int]]":
        """How to compute attention: readers, each with its number of queries. Decoding entries may get a sparse one."""
        entries = [(path[-(new + window - 1) :], new) for path, new in self._entries]
        count = next((at for at, (_, new) in enumerate(entries) if new > MAX_DRAFT + 1), len(entries))
        (decoding, cost), (reading, _) = _cut(entries[:count]), _cut(entries[count:])
        paths = [path[: len(path) - left][-window:] for path, new in entries[:count] for left in reversed(range(new))]
        count = len(paths)
        if not (self._may_be_sparse and paths and cost > COST_PER_KEY * count * max(map(len, paths))):
            return [(MaskedPaths(decoding + reading, window, self.device), len(self.slots))]
        rest = [(MaskedPaths(reading, window, self.device), len(self.slots) - count)] if reading else []
        return [(SparsePaths(paths), count), *rest]


class BothWaysAttention(PoolAttention):
    """Attention for one pass, in which each new token sees on to its horizon among its entry's new tokens."""

    def __init__(self, pool: KVPool, entries: list[Entry], runner: ModelRunner, horizons: list[np.ndarray]) -> None:
        super().__init__(pool, entries, runner)
        self._horizons = horizons

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        buffers = self._pool.write(f"key{layer}", self.slots, key), self._pool.write(f"value{layer}", self.slots, value)
        masks = []
        for (path, new), horizons in zip(self._entries, self._horizons, strict=True):
            seen, own = np.arange(len(path)) - (len(path) - new), np.arange(new)[:, None]
            visible = (seen <= horizons[:, None]) & (seen > own - (scoring.window or len(path)))
            masks.append(additive_mask(torch.from_numpy(visible).to(self.device)))
        paths = [torch.from_numpy(path).to(self.device) for path, _ in self._entries]
        keys, values = ([buffer.index_select(1, path) for path in paths] for buffer in buffers)
        return attend_blocks(query, keys, values, masks, scoring)


class MaskedPaths:
    """Masked attention over the pool, in which a block of new tokens reads all the keys that any of them sees."""

    def __init__(self, blocks: list[list[Entry]], window: int, device: torch.device) -> None:
        self._keys: list[slice | torch.Tensor] = []
        self._masks = [self._plan(block, window, device) for block in blocks]

    def _plan(self, block: list[Entry], window: int, device: torch.device) -> torch.Tensor:
        block = [(path[-(new + window - 1) :], new) for path, new in block]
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
            seen = np.tri(new, len(path), len(path) - new, dtype=bool)
            if len(path) > window:
                seen &= ~np.tri(new, len(path), len(path) - new - window, dtype=bool)
            visible[row : row + new, np.searchsorted(keys, path)] = seen
            row += new
        return additive_mask(torch.from_numpy(visible).to(device))

    def attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        return attend_blocks(query, self._read(keys), self._read(values), self._masks, scoring)

    def _read(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return [buffer[:, keys] if isinstance(keys, slice) else buffer.index_select(1, keys) for keys in self._keys]


def _cut(entries: list[Entry]) -> tuple[list[list[Entry]], int]:
    """Cut the entries into blocks, and give the total cost. Neighbours join where shared keys make that cheaper."""
    blocks: list[list[Entry]] = []
    latest_block = np.full(max((path.max() + 1 for path, _ in entries), default=0), -1)
    queries = keys = total = 0
    for whole, new in entries:
        for left in range(new, 0, -BLOCK_QUERIES):
            taken = min(left, BLOCK_QUERIES)
            path = whole[: len(whole) - left + taken]
            unseen = int(np.count_nonzero(latest_block[path] != len(blocks)))
            added, alone = _cost(queries + taken, keys + unseen) - _cost(queries, keys), _cost(taken, len(path))
            if not blocks or added > alone or queries + taken > BLOCK_QUERIES:
                blocks.append([])
                queries, keys, unseen, added = 0, 0, len(path), alone
            blocks[-1].append((path, taken))
            latest_block[path] = len(blocks)
            queries, keys, total = queries + taken, keys + unseen, total + added
    return blocks, total


def _cost(queries: int, keys: int) -> int:
    return COST_PER_BLOCK + keys * (COST_OF_READING + queries)
