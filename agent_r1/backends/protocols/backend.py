"""The parts of a back end: a sampler, learners, and the weight sync between them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agent_r1.backends.protocols.learner import Learners
from agent_r1.backends.protocols.sampler import Sampler


class WeightSync(Protocol):
    """Keeps the sampler's weights current. Sampling happens between `push` and `release`, and training outside."""

    def push(self, version: int | None = None) -> None:
        """Make the sampler ready, with the policy's current weights. The same `version` means the same weights."""

    def release(self) -> None:
        """End sampling for now, so that its memory may go to the learners. Raises if the sampler has failed."""

    def take_metrics(self) -> dict[str, float]:
        """Counts of the sampler's work since the last call."""


class SamplerState(Protocol):
    """What a sampler carries from batch to batch. It shapes the passes, and so the rounding of a resumed run."""

    def snapshot(self) -> "SamplerState":
        """A copy that further sampling does not change."""

    def save(self, checkpoint: Path) -> None: ...

    def load(self, checkpoint: Path) -> None:
        """Take the checkpoint's state, if it has one."""


@dataclass(frozen=True)
class Backend:
    sampler: Sampler
    learners: Learners
    sync: WeightSync
    sampler_state: SamplerState | None = None

    def take_metrics(self) -> dict[str, float]:
        """Counts of the work done since the last call."""
        return self.sync.take_metrics() | self.learners.take_metrics()
