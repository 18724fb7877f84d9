"""Sampling without a tree: all requests decode in one batch, on the model's own kind of cache."""

import sys
from dataclasses import dataclass

import numpy as np
import torch

from agent_r1.engine.chains import shared_length
from agent_r1.engine.drawing import draw_each
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.request import Request
from agent_r1.engine.row_cache import PER_ROW, PER_TOKEN, RowCache, State, gather
from agent_r1.engine.state_store import StateStore

MIN_REQUESTS = 8
"""The number of requests that may run together, however small the cache."""
MIN_SHARED_PREFIX = 32
MAX_SINGLE_STEPS, MAX_UNEVENNESS = 32, 8
"""Limits on the tokens prefilled singly, for a model that needs that: after a kept state, and after a new one."""

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class RowCost:
    fixed: int
    per_token: int

    @classmethod
    def of(cls, one_token: RowCache) -> "RowCost":
        return cls(one_token.nbytes(PER_ROW), one_token.nbytes(PER_TOKEN))

    def for_batch(self, requests: list[Request]) -> int:
        return len(requests) * (self.fixed + self.per_token * max((each.max_length for each in requests), default=0))


class ChainEngine:
    """An engine that decodes all requests in one batch.

    That batch takes up to half of `cache_bytes`. The rest keeps states for later turns.
    """

    capacity = sys.maxsize

    def __init__(self, runner: ModelRunner, cache_bytes: float, cost: RowCost, adds_many: bool) -> None:
        self._runner = runner
        self._cache_bytes = cache_bytes
        self._cost = cost
        self._adds_many = adds_many
        self.tokens_computed = self.passes = 0
        self.clear()

    def clear(self) -> None:
        if self._runner.images:
            self._runner.images.forget_trained()
        self._requests: list[Request] = []
        self._members: list[Request] = []
        self._batch = RowCache([])
        self._store = StateStore()

    def admit(self, request: Request) -> bool:
        requests = [*self._requests, request]
        if len(requests) > MIN_REQUESTS and 2 * self._cost.for_batch(requests) > self._cache_bytes:
            return False
        self._requests = requests
        return True

    def remove(self, request: Request) -> None:
        self._requests.remove(request)

    @torch.inference_mode()
    def step(self) -> None:
        with self._runner.autocast():
            # A prompt of one token has no state to join the batch with.
            if lone := [request for request in self._requests if len(request.tokens) == 1]:
                self._decode(RowCache([0] * len(lone)), lone)
            if (running := [each for each in self._requests if each.finish_reason is None]) != self._members:
                self._regroup(running)
            if running:
                self._decode(self._batch, running)

    def _decode(self, batch: RowCache, requests: list[Request]) -> None:
        self.tokens_computed += len(requests)
        self.passes += 1
        draw_each(batch.advance(self._runner, [request.tokens[-1:] for request in requests]), requests)

    def _regroup(self, running: list[Request]) -> None:
        states = {request: (self._batch, row) for row, request in enumerate(self._members)}
        for request in self._members:
            if request.finish_reason:
                self._store.add(request.tokens[:-1], states[request])
        prompts = {request: tuple(request.tokens[:-1]) for request in running if request not in states}
        distinct = list(dict.fromkeys(prompts.values()))
        if self._adds_many and len(distinct) > 1:
            shared = distinct[0][: shared_length(np.array(min(distinct)), np.array(max(distinct)))]
            if len(shared) - _length(self._store.longest_prefix(shared)) >= MIN_SHARED_PREFIX:
                self._prefill([shared])
        reached = self._prefill(distinct)
        states |= {request: reached[prompt] for request, prompt in prompts.items()}
        self._store.shrink(self._cache_bytes - self._cost.for_batch(running))
        self._members = running
        self._batch = gather([states[request] for request in running]) if running else RowCache([])

    def _prefill(self, prompts: list[Tokens]) -> dict[Tokens, State]:
        """Compute each prompt's state. Prompts advance together by what the shortest lacks, so none needs padding."""
        states: dict[Tokens, State] = {}
        missing = {prompt: len(prompt) for prompt in prompts}
        for prompt in prompts:
            if state := self._store.longest_prefix(prompt):
                rest = len(prompt) - _length(state)
                if self._adds_many or rest <= MAX_SINGLE_STEPS:
                    states[prompt], missing[prompt] = state, rest
        while pending := [prompt for prompt in prompts if missing[prompt]]:
            fresh = [prompt for prompt in pending if prompt not in states]
            chosen, size = self._next_pass({prompt: missing[prompt] for prompt in fresh or pending}, bool(fresh))
            batch = RowCache([0] * len(chosen)) if fresh else gather([states[prompt] for prompt in chosen])
            batch.advance(self._runner, [prompt[-missing[prompt] :][:size] for prompt in chosen])
            self.tokens_computed += size * len(chosen)
            self.passes += 1
            for row, prompt in enumerate(chosen):
                missing[prompt] -= size
                states[prompt] = (batch, row) if missing[prompt] else self._store.add(prompt, (batch, row))
        return states

    def _next_pass(self, missing: dict[Tokens, int], are_fresh: bool) -> tuple[list[Tokens], int]:
        if not (self._adds_many or are_fresh):
            return list(missing), 1
        most = max(missing.values())
        # Halving what is missing takes few passes, however the lengths differ.
        least = most / 2 if self._adds_many else most - MAX_UNEVENNESS
        chosen = [prompt for prompt, count in missing.items() if count >= least]
        size = min(missing[prompt] for prompt in chosen)
        return chosen[: max(1, self._runner.max_tokens // size)], size


def _length(state: State | None) -> int:
    return state[0].lengths[state[1]] if state else 0
