"""The sampler's forward passes on a GPU, where launching a small pass's kernels takes far longer than running them."""

from dataclasses import dataclass

import numpy as np
import torch

from agent_r1.engine.attention import Scoring, hidden_states
from agent_r1.engine.device import upload, waits_for_device
from agent_r1.engine.kv_pool import Entry, KVPool
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.path_attention import attend_paths
from agent_r1.engine.path_table import PathTable

GRAPH_SIZES = (16, 64, 128, 256, 512, 1024)


@dataclass
class _PathAttention:
    pool: KVPool
    paths: torch.Tensor
    starts: torch.Tensor
    depths: torch.Tensor
    slots: torch.Tensor
    device: torch.device

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        keys = self.pool.write(f"key{layer}", self.slots, key)
        values = self.pool.write(f"value{layer}", self.slots, value)
        return attend_paths(query, keys, values, self.paths, self.starts, self.depths, scoring)


class CudaForwardRunner:
    """Runs the sampler's passes on a GPU, padding a small one to one of a few sizes to replay its CUDA graph.

    A graph holds addresses. So the pool is never freed, and the graphs follow the weights, which change in place.
    """

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        self._runner = runner
        self._padding_slot = capacity
        self.pool = KVPool(capacity + 1, runner.dtype)
        self._paths = PathTable(runner.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._can_record = runner.device.type == "cuda"

    def clear(self) -> None:
        """Do nothing: a slot is written before any path holds it."""

    def make_room(self, entries: list[Entry]) -> None:
        """Do nothing: the pool has its whole size from the start."""

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        table = self._paths.slots
        starts = np.repeat(self._paths.update([path for path, _ in entries]), [new for _, new in entries])
        if self._paths.slots is not table:
            self._graphs.clear()
        count = len(tokens)
        size = next((size for size in GRAPH_SIZES if size >= count), count)
        columns = np.zeros((5, size), dtype=np.int64)
        depths = [depth for path, new in entries for depth in range(len(path) - new, len(path))]
        columns[:, :count] = tokens, positions, depths, starts, np.concatenate([path[-new:] for path, new in entries])
        columns[-1, count:] = self._padding_slot
        self._run(upload(columns, self._runner.device), size)

    def _run(self, inputs: torch.Tensor, size: int) -> None:
        if size in self._graphs:
            graph, recorded_inputs = self._graphs[size]
            recorded_inputs.copy_(inputs)
            graph.replay()
            return
        self._forward(inputs)
        if size in GRAPH_SIZES and self._can_record:
            self._record(inputs, size)

    def _record(self, inputs: torch.Tensor, size: int) -> None:
        if not self._graphs and waits_for_device(lambda: self._forward(inputs)):
            self._runner.notify(
                "Sampling without CUDA graphs, which is slower, as the model reads results on the host."
            )
            self._can_record = False
            return
        shared_memory = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=shared_memory, capture_error_mode="thread_local"):
            self._forward(inputs)
        self._graphs[size] = graph, inputs

    def _forward(self, inputs: torch.Tensor) -> None:
        tokens, positions, depths, starts, slots = inputs
        attention_metadata = _PathAttention(self.pool, self._paths.slots, starts, depths, slots, inputs.device)
        dtype = self._runner.dtype
        # What has no copy in this dtype, a graph must cast itself: a cached cast would go stale.
        with torch.autocast(inputs.device.type, dtype=dtype, enabled=dtype != torch.float32, cache_enabled=False):
            hidden = hidden_states(self._runner.model.base_model, tokens, positions, attention_metadata)
        self.pool.write("hidden", slots, hidden)
