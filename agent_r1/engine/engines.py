"""Engines advance a changing set of requests by a token at a time."""

import importlib.util
import inspect
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch

from agent_r1.engine.kv_pool import Entry, KVPool, MaskedPasses
from agent_r1.engine.logprobs import LOGITS_PER_CHUNK
from agent_r1.engine.network import Network
from agent_r1.engine.prefix_cache import Node, PrefixCache
from agent_r1.engine.request import Request, draw

PLAIN_ENGINE_REQUESTS = 8
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What models call their cache, by architecture and transformers release."""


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


class Passes(Protocol):
    pool: KVPool

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        """Write the keys, values and final hidden states of the entries' new tokens to the pool."""

    def clear(self) -> None: ...


def _make_passes(network: Network, capacity: int) -> Passes:
    if network.device.type == "cuda" and importlib.util.find_spec("triton"):
        from agent_r1.engine.cuda_passes import CudaPasses

        return CudaPasses(network, capacity)
    return MaskedPasses(network, capacity)


@dataclass
class _Path:
    """How far into the cache a request has come."""

    node: Node
    slots: np.ndarray
    length: int = 0


class TreeEngine:
    """One forward pass per step, over the tokens that no request has computed yet, be they prompt or reply."""

    def __init__(self, network: Network, capacity: int) -> None:
        self._network = network
        self.capacity = capacity
        self.tokens_computed = 0
        self._passes = _make_passes(network, capacity)
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self.capacity)
        self._passes.clear()
        self._paths: dict[Request, _Path] = {}
        self._promised = 0

    def admit(self, request: Request) -> bool:
        # Room is promised for the longest reply, so a request that has started never has to give way.
        if self._cache.held + self._promised + request.max_length > self.capacity:
            return False
        path = self._paths[request] = _Path(self._cache.root, np.empty(request.max_length, dtype=np.int64))
        self._promised += request.max_length
        self._extend(request, path, max_new=0)
        return True

    def remove(self, request: Request) -> None:
        path = self._paths.pop(request)
        self._promised -= request.max_length - path.length
        self._cache.release(path.node)

    @torch.inference_mode()
    def step(self) -> None:
        with self._network.autocast():
            self._compute_new_tokens()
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
            self._promised -= 1
        return added

    def _compute_new_tokens(self) -> None:
        entries: list[Entry] = []
        tokens: list[int] = []
        positions: list[int] = []
        for request, path in self._paths.items():
            if added := self._extend(request, path, self._network.max_tokens - len(tokens)):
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
        head = self._network.model.get_output_embeddings()
        chunk_size = max(1, LOGITS_PER_CHUNK[self._network.device.type] // head.out_features)
        for by_slot in ready.values():
            slots = iter(by_slot)
            while chunk := list(islice(slots, chunk_size)):
                draw(head(self._passes.pool["hidden"][chunk]), [by_slot[slot] for slot in chunk])


class PlainEngine:
    """For models that cannot share tokens: each request runs alone, on the model's own kind of cache."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.capacity = sys.maxsize
        self.tokens_computed = 0
        self._states: dict[Request, dict[str, Any]] = {}
        parameters = inspect.signature(network.model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), None)

    def clear(self) -> None:
        self._states = {}

    def admit(self, request: Request) -> bool:
        if len(self._states) == PLAIN_ENGINE_REQUESTS:
            return False
        self._states[request] = {}
        return True

    def remove(self, request: Request) -> None:
        del self._states[request]

    @torch.inference_mode()
    def step(self) -> None:
        for request, state in self._states.items():
            input_ids = torch.tensor([request.tokens[-1:] if state else request.tokens], device=self._network.device)
            with self._network.autocast():
                output = self._network.model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **state)
            if self._cache_name and (cache := getattr(output, self._cache_name, None)) is not None:
                state[self._cache_name] = cache
            self.tokens_computed += input_ids.shape[1]
            draw(output.logits[:, -1], [[request]])
