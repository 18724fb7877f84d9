"""The learner protocol, and the rows that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch


@dataclass
class TrainingSample:
    """One step as a model sees it. `targets` indexes the tokens that are scored; each field has a value per target."""

    tokens: np.ndarray
    targets: np.ndarray
    fields: dict[str, np.ndarray]


@dataclass(frozen=True)
class TokenBatch:
    """The targets of some whole rows, end to end. `row_index` says which row each belongs to."""

    outputs: dict[str, torch.Tensor]
    """The model's outputs, with gradient: `logprobs` with `entropy` or an `entropy_estimate`, or `values`."""
    fields: dict[str, torch.Tensor]
    row_index: torch.Tensor
    row_lengths: torch.Tensor

    @classmethod
    def of(cls, rows: Sequence[TrainingSample], outputs: dict[str, torch.Tensor]) -> "TokenBatch":
        device = next(iter(outputs.values())).device
        lengths = torch.tensor([len(row.targets) for row in rows], device=device)
        fields = {
            name: torch.tensor(np.concatenate([row.fields[name] for row in rows]), dtype=torch.float32, device=device)
            for name in rows[0].fields
        }
        return cls(outputs, fields, torch.repeat_interleave(lengths), lengths)


Loss = Callable[[TokenBatch], tuple[torch.Tensor, dict[str, torch.Tensor]]]
"""A function that gives a micro-batch's share of the loss and of each metric. Shares add up to the mini-batch's."""


@dataclass(frozen=True)
class UpdateResult:
    """The result of one optimizer step. If `grad_norm` is not finite, the weights were left as they were."""

    loss: float
    grad_norm: float
    metrics: dict[str, float]


class Learner(Protocol):
    """A policy or a critic."""

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        """Per target, a policy's log-prob or a critic's value."""

    def update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        """One optimizer step on the loss summed over all rows."""


class Learners(Protocol):
    """The models that a run trains or compares with."""

    @property
    def policy(self) -> Learner: ...

    @property
    def critic(self) -> Learner | None: ...

    def reference_logprobs(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]: ...

    def take_metrics(self) -> dict[str, float]:
        """Counts of the work done since the last call."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...
