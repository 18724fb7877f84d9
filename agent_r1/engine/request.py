"""A sampling request, with the reply's tokens so far."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from agent_r1.backends.protocols.sampler import FinishReason, Sample, SamplingParams
from agent_r1.errors import RunError


@dataclass(eq=False)
class Request:
    tokens: list[int]
    params: SamplingParams
    eos_ids: Collection[int]
    decode: Callable[[list[int]], str]
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    never_sampled: tuple[int, ...] = ()
    """Tokens that are left out of the draw as top-k leaves some out, so that the others keep their log-probs."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.params.max_tokens
        # A generator per request: what a request samples does not depend on who shares its batch.
        self._random = random.Random(self.params.seed)
        self._quantiles: list[float] = []

    def quantile(self, ahead: int = 0) -> float:
        """The random quantile for the next token, or for the one `ahead` places later. Asking does not consume it."""
        while len(self._quantiles) <= len(self.logprobs) + ahead:
            self._quantiles.append(self._random.random())
        return self._quantiles[len(self.logprobs) + ahead]

    def append(self, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            raise RunError(
                "The model gave NaN logits. Check its weights, or set actor_rollout_ref.model.dtype=float32."
            )
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.eos_ids or self._met_stop_string():
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _met_stop_string(self) -> bool:
        if not self.params.stop:
            return False
        # A token holds at least a byte; one more token keeps the leading space that some decoders drop.
        window = max(len(stop.encode()) for stop in self.params.stop) + 1
        tail = self.decode(self.tokens[max(self.prompt_length, len(self.tokens) - window) :])
        return any(stop in tail for stop in self.params.stop)

    def result(self) -> Sample:
        assert self.finish_reason is not None
        return Sample(self.tokens[self.prompt_length :], self.logprobs, self.finish_reason)
