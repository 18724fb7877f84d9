"""The sampler protocol: a prompt in, ids and log-probs out."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from agent_r1.model_input import ModelInput

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of one sampling request. Temperature 0 is greedy; top_p 1 and top_k -1 (or 0) are off."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    seed: int = 0
    episode: str = ""
    """A routing key: one episode's requests go to one replica, which has their history cached."""

    def for_flows(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("seed", "episode")}

    def __post_init__(self) -> None:
        """Check the values and make them plain Python: vLLM hangs on a float for a count, and cannot send numpy's."""
        for name in ("max_tokens", "top_k", "seed"):
            object.__setattr__(self, name, whole_number(getattr(self, name), name))
        for name in ("temperature", "top_p"):
            object.__setattr__(self, name, float(getattr(self, name)))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise ValueError(f"Each stop string must be a text that is not empty, unlike in {self.stop!r:.80}.")
        object.__setattr__(self, "stop", tuple(map(str, self.stop)))
        if self.max_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise ValueError(f"Need max_tokens >= 1, temperature >= 0 and 0 < top_p <= 1: {self}")


def whole_number(value: Any, name: str) -> int:
    if not hasattr(value, "__int__") or not math.isfinite(value) or int(value) != value:
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}.")
    return int(value)


@dataclass(frozen=True)
class Sample:
    """A reply, with the token that ended it.

    Log-probs are taken after temperature and before top-p and top-k, as the learner takes them.
    """

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    weights_version: int | None = None


class Sampler(Protocol):
    @property
    def cache_tokens(self) -> int:
        """How many computed tokens it can keep for later requests."""

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample: ...
