"""Sampling on a cache that cannot be taken apart: requests that start together at one length stay together."""

import sys

import torch

from agent_r1.engine.drawing import draw_each
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import rope_switch
from agent_r1.engine.request import Request
from agent_r1.engine.row_cache import RowCache

MIN_REQUESTS, MAX_REQUESTS = 8, 64
MAX_TOKENS = 2**15
"""The token limit for all requests together, beyond MIN_REQUESTS. The size of such a cache in bytes is not known."""


class CohortEngine:
    capacity = sys.maxsize

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._switch = rope_switch(runner.model.config)
        self.tokens_computed = self.passes = 0
        self.clear()

    def clear(self) -> None:
        if self._runner.images:
            self._runner.images.forget_trained()
        self._requests: set[Request] = set()
        self._starting: dict[int, list[Request]] = {}
        self._cohorts: dict[RowCache, list[Request]] = {}

    def admit(self, request: Request) -> bool:
        rows = [each for cohort in [*self._cohorts.values(), *self._starting.values()] for each in cohort]
        tokens = request.max_length + sum(each.max_length for each in rows)
        if len(rows) >= (MIN_REQUESTS if tokens > MAX_TOKENS else MAX_REQUESTS):
            return False
        self._requests.add(request)
        self._starting.setdefault(len(request.tokens), []).append(request)
        return True

    def remove(self, request: Request) -> None:
        self._requests.remove(request)
        self._cohorts = {batch: rows for batch, rows in self._cohorts.items() if not self._requests.isdisjoint(rows)}

    @torch.inference_mode()
    def step(self) -> None:
        self._cohorts |= {RowCache([0] * len(rows)): rows for rows in self._starting.values()}
        self._starting = {}
        for batch, rows in self._cohorts.items():
            if batch.cache is None or batch.lengths[0] == self._switch:
                rows[:] = [request for request in rows if request in self._requests]
                batch.lengths, batch.cache = [0] * len(rows), None
            # A request that has left keeps its row, whose output is not used.
            tokens = [request.tokens if batch.cache is None else request.tokens[-1:] for request in rows]
            self.tokens_computed += sum(map(len, tokens))
            self.passes += 1
            with self._runner.autocast():
                draw_each(batch.advance(self._runner, tokens), rows)
