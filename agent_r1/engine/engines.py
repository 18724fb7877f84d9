"""Engines advance a changing set of requests by a token at a time."""

import importlib.util
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from agent_r1.engine.kv_pool import Entry, KVPool, MaskedForwardRunner
from agent_r1.engine.logprobs import LOGITS_PER_CHUNK, Head
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import rope_switch
from agent_r1.engine.prefix_cache import Node, PrefixCache
from agent_r1.engine.request import Request, draw


class Engine(Protocol):
    capacity: int
    """The most tokens that one request may span."""
    tokens_computed: int

    def admit(self, request: Request) -> bool:
        """Take the request, if there is room to finish it."""

    def remove(self, request: Request) -> None: ...

    def step(self) -> None: ...

    def clear(self) -> None:
        """Forget all requests and everything computed."""


class ForwardRunner(Protocol):
    pool: KVPool

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        """Write the keys, values and final hidden states of the entries' new tokens to the pool."""

    def clear(self) -> None: ...


def _make_forward_runner(runner: ModelRunner, capacity: int) -> ForwardRunner:
    if runner.device.type == "cuda" and importlib.util.find_spec("triton"):
        from agent_r1.engine.cuda_runner import CudaForwardRunner

        return CudaForwardRunner(runner, capacity)
    return MaskedForwardRunner(runner, capacity)


@dataclass
class _Path:
    """How far into the cache a request has come."""

    node: Node
    slots: np.ndarray
    promised: int
    """The slots that it may still take."""
    is_long: bool
    length: int = 0


class TreeEngine:
    """One forward pass per step, over the tokens that no request has computed yet, be they prompt or reply."""

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        self._runner = runner
        self.capacity = capacity
        self.tokens_computed = 0
        self._switch = rope_switch(runner.model.config) or sys.maxsize
        self._passes = _make_forward_runner(runner, capacity)
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self.capacity)
        self._passes.clear()
        self._paths: dict[Request, _Path] = {}
        self._promised = 0

    def admit(self, request: Request) -> bool:
        # Room is promised for the longest reply, so a request that has started never has to give way.
        is_long = len(request.tokens) > self._switch
        may_start_over = not is_long and request.max_length > self._switch + 1
        room = request.max_length + (self._switch if may_start_over else 0)
        if self._paths and self._cache.held + self._promised + room > self.capacity:
            return False
        slots = np.empty(request.max_length, dtype=np.int64)
        path = self._paths[request] = _Path(self._cache.roots[is_long], slots, room, is_long)
        self._promised += room
        self._extend(request, path, max_new=0)
        return True

    def remove(self, request: Request) -> None:
        path = self._paths.pop(request)
        self._promised -= path.promised
        self._cache.release(path.node)

    @torch.inference_mode()
    def step(self) -> None:
        for request, path in self._paths.items():
            if len(request.tokens) > self._switch and not path.is_long:
                # All its positions are now encoded differently, so what it has computed is of no use.
                self._cache.release(path.node)
                path.node, path.length, path.is_long = self._cache.roots[True], 0, True
        with self._runner.autocast():
            for is_long in {path.is_long for path in self._paths.values()}:
                self._compute_new_tokens(is_long)
            self._draw()

    def _extend(self, request: Request, path: _Path, max_new: int) -> int:
        """Follow the request's tokens through the cache, adding up to `max_new` nodes; return how many were added."""
        added = 0
        for token in request.tokens[path.length :]:
            node = path.node.children.get(token)
            if node is None:
                if added == max_new:
                    break
                node = self._cache.add(path.node, token)
                added += 1
            self._cache.hold(node)
            path.node, path.slots[path.length] = node, node.slot
            path.length += 1
            path.promised -= 1
            self._promised -= 1
        return added

    def _compute_new_tokens(self, is_long: bool) -> None:
        entries: list[Entry] = []
        tokens: list[int] = []
        positions: list[int] = []
        # Those that decode go first: attention reads their paths in another way than those of prompts.
        for request, path in sorted(self._paths.items(), key=lambda pair: len(pair[0].tokens) - pair[1].length > 1):
            if path.is_long != is_long:
                continue
            budget = max(0, self._runner.max_tokens - len(tokens))
            if is_long and not entries:
                # The model chooses its encoding by the last position that a pass reaches.
                budget = max(budget, self._switch + 1 - path.length)
            if added := self._extend(request, path, budget):
                entries.append((path.slots[: path.length], added))
                tokens += request.tokens[path.length - added : path.length]
                positions += range(path.length - added, path.length)
        if entries:
            self._passes.run(entries, tokens, positions)
            self.tokens_computed += len(tokens)

    def _draw(self) -> None:
        ready: dict[tuple[float, float, int], dict[int, list[Request]]] = defaultdict(lambda: defaultdict(list))
        for request, path in self._paths.items():
            if path.length == len(request.tokens):
                params = request.params
                ready[params.temperature, params.top_p, params.top_k][path.node.slot].append(request)
        head = Head(self._runner.model)
        chunk_size = max(1, LOGITS_PER_CHUNK[self._runner.device.type] // head.linear.out_features)
        for by_slot in ready.values():
            slots = iter(by_slot)
            while chunk := list(islice(slots, chunk_size)):
                draw(head(self._passes.pool["hidden"][chunk]), [by_slot[slot] for slot in chunk])
