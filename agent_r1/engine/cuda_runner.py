"""The sampler's forward passes on a GPU, where launching a small pass's kernels takes far longer than running them."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch

from agent_r1.engine.attention import Scoring, hidden_states
from agent_r1.engine.kv_pool import Entry, KVPool
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.path_attention import attend_paths

GRAPH_SIZES = (16, 64, 128, 256, 512, 1024)
FIRST_PATHS_SIZE = 2**20


@dataclass
class _PathAttention:
    pool: KVPool
    paths: torch.Tensor
    starts: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    device: torch.device

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        keys = self.pool.write(f"key{layer}", self.slots, key)
        values = self.pool.write(f"value{layer}", self.slots, value)
        return attend_paths(query, keys, values, self.paths, self.starts, self.positions, scoring)


class CudaForwardRunner:
    """A small pass is padded to one of a few sizes, and replays that size's CUDA graph.

    A graph holds addresses. So the pool is never freed, and the graphs follow the weights, which change in place.
    """

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        self._runner = runner
        self._padding_slot = capacity
        self.pool = KVPool(capacity + 1, runner.dtype)
        self._paths = torch.empty(0, dtype=torch.int32, device=runner.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._can_record = True

    def clear(self) -> None:
        """Nothing to do: a slot is written before any path holds it."""

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        paths = np.concatenate([path for path, _ in entries], dtype=np.int32)
        if len(paths) > len(self._paths):
            self._paths = self._paths.new_empty(max(FIRST_PATHS_SIZE, 4 * len(paths)))
            self._graphs.clear()
        self._paths[: len(paths)].copy_(torch.from_numpy(paths))

        count = len(tokens)
        size = next((size for size in GRAPH_SIZES if size >= count), count)
        lengths = np.array([len(path) for path, _ in entries])
        starts = np.repeat(lengths.cumsum() - lengths, [new for _, new in entries])
        columns = np.zeros((4, size), dtype=np.int64)
        columns[:, :count] = tokens, positions, starts, paths[starts + positions]
        columns[-1, count:] = self._padding_slot
        self._run(torch.from_numpy(columns), size)

    def _run(self, columns: torch.Tensor, size: int) -> None:
        if size in self._graphs:
            graph, inputs = self._graphs[size]
            inputs.copy_(columns)
            graph.replay()
            return
        inputs = columns.to(self._runner.device)
        self._forward(inputs)
        if size in GRAPH_SIZES and self._can_record:
            self._record(inputs, size)

    def _record(self, inputs: torch.Tensor, size: int) -> None:
        if not self._graphs and self._waits_for_device(inputs):
            self._can_record = False
            return
        shared_memory = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=shared_memory, capture_error_mode="thread_local"):
            self._forward(inputs)
        self._graphs[size] = graph, inputs

    def _waits_for_device(self, inputs: torch.Tensor) -> bool:
        """A model that reads a result on the host, as some do to route to experts, cannot be recorded."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._forward(inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def _forward(self, inputs: torch.Tensor) -> None:
        tokens, positions, starts, slots = inputs
        attention_metadata = _PathAttention(self.pool, self._paths, starts, positions, slots, inputs.device)
        dtype = self._runner.dtype
        # A graph must cast the weights itself: a cached cast would go stale.
        with torch.autocast("cuda", dtype=dtype, enabled=dtype != torch.float32, cache_enabled=False):
            hidden = hidden_states(self._runner.model.base_model, tokens, positions, attention_metadata)
        self.pool.write("hidden", slots, hidden)
