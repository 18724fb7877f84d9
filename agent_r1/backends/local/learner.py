"""Gradient steps on a model, through its runner."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.backends.protocols.learner import Loss, TokenBatch, TrainingSample, UpdateResult
from agent_r1.config.actor import OptimConfig
from agent_r1.engine.model_runner import LESS_MEMORY, ModelRunner
from agent_r1.errors import RunError


class LocalLearner:
    """Scores and updates one model in this process. `run(function, *args)` picks the thread for tensor work."""

    def __init__(self, runner: ModelRunner, optim: OptimConfig, run: Callable[..., Any] = operator.call) -> None:
        self._run = run
        self.runner = runner
        self._weights = list(runner.trainable().values())
        self._max_grad_norm = optim.clip_grad
        self.optimizer = torch.optim.AdamW(
            self._weights, lr=optim.lr, betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        return self._run(self.runner.score, rows)

    def update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        return self._run(self._update, rows, loss, lr)

    def _update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        def from_the_start() -> tuple[float, dict[str, float]]:
            self.optimizer.zero_grad()
            with self.runner.keeping_casts():
                return self.accumulate_gradients(rows, loss)

        total, metrics = self.runner.within_memory(from_the_start)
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

    def accumulate_gradients(self, rows: Sequence[TrainingSample], loss: Loss) -> tuple[float, dict[str, float]]:
        total = 0.0
        metrics: dict[str, float] = defaultdict(float)
        for members, outputs in self.runner.micro_batches(rows):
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
            for name, weight in self.runner.trainable().items()
            for moment, tensor in self.optimizer.state.get(weight, {}).items()
        }

    def load_optimizer_tensors(self, tensors: dict[str, torch.Tensor]) -> None:
        weights = self.runner.trainable()
        for key, tensor in tensors.items():
            name, _, moment = key.rpartition("/")
            self.optimizer.state[weights[name]][moment] = tensor.to(self.runner.device, copy=True)
