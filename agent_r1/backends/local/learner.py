"""Gradient steps on a network."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.config.schema import OptimConfig
from agent_r1.engine.network import LESS_MEMORY, Network
from agent_r1.errors import RunError
from agent_r1.model.learner import Loss, Row, TokenBatch, UpdateResult


class LocalLearner:
    """`run(function, *args)` does the tensor work, on whichever thread it chooses."""

    def __init__(self, network: Network, optim: OptimConfig, run: Callable[..., Any] = operator.call) -> None:
        self._run = run
        self.network = network
        self._weights = list(network.trainable().values())
        self._max_grad_norm = optim.clip_grad
        self.optimizer = torch.optim.AdamW(
            self._weights, lr=optim.lr, betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )

    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return self._run(self.network.score, rows)

    def update(self, rows: Sequence[Row], loss: Loss, lr: float) -> UpdateResult:
        return self._run(self._update, rows, loss, lr)

    def _update(self, rows: Sequence[Row], loss: Loss, lr: float) -> UpdateResult:
        def from_the_start() -> tuple[float, dict[str, float]]:
            self.optimizer.zero_grad()
            with self.network.keeping_casts():
                return self.accumulate_gradients(rows, loss)

        total, metrics = self.network.within_memory(from_the_start)
        if not rows:
            # Rows without loss are left out as an optimisation only, so momentum and decay still take their step.
            for weight in self._weights:
                weight.grad = torch.zeros_like(weight)
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self._weights, self._max_grad_norm, foreach=True))
        if math.isfinite(grad_norm):
            self.optimizer.param_groups[0]["lr"] = lr
            try:
                self.optimizer.step()
            except torch.OutOfMemoryError as error:
                raise RunError(f"The optimizer's state does not fit: {str(error):.300}{LESS_MEMORY}") from None
        self.optimizer.zero_grad()
        return UpdateResult(total, grad_norm, metrics)

    def accumulate_gradients(self, rows: Sequence[Row], loss: Loss) -> tuple[float, dict[str, float]]:
        total = 0.0
        metrics: dict[str, float] = defaultdict(float)
        for members, outputs in self.network.micro_batches(rows):
            share, metric_shares = loss(TokenBatch.of([rows[index] for index in members], outputs))
            share.backward()
            total += share.item()
            for name, value in metric_shares.items():
                metrics[name] += value.item()
        return total, dict(metrics)

    def optimizer_tensors(self) -> dict[str, torch.Tensor]:
        """The optimizer's state as "<weight name>/<moment>". Its settings are not stored: the config decides those."""
        return {
            f"{name}/{moment}": tensor
            for name, weight in self.network.trainable().items()
            for moment, tensor in self.optimizer.state.get(weight, {}).items()
        }

    def load_optimizer_tensors(self, tensors: dict[str, torch.Tensor]) -> None:
        weights = self.network.trainable()
        for key, tensor in tensors.items():
            name, _, moment = key.rpartition("/")
            self.optimizer.state[weights[name]][moment] = tensor.to(self.network.device, copy=True)
