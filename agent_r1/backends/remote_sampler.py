"""The base class of samplers that run in other processes."""

import asyncio
import math
import sys
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from agent_r1.backends.protocols.sampler import Sample, SamplingParams
from agent_r1.chat.format import ChatFormat
from agent_r1.errors import RunError, SamplerFailure
from agent_r1.model_input import ModelInput

SECONDS_PER_TOKEN = 0.2
"""The time allowed per token on top of the timeout, for a slow sampler whose replies all run to their limit."""


@contextmanager
def blamed_on_the_sampler() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise SamplerFailure(str(error)) from None


class RemoteSampler(ABC):
    """A sampler in another process. It keeps a failure for the sync to raise, or one episode would get the blame."""

    cache_tokens = sys.maxsize

    def __init__(self, chat: ChatFormat, timeout: float = math.inf) -> None:
        self._chat = chat
        self._timeout = timeout
        self._last_answer = 0.0
        self._failure: RunError | None = None

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        if not prompt:
            raise ValueError("The prompt is empty: the model needs at least one token.")
        self.raise_any_failure()
        try:
            return await self._whole_reply(prompt.array.tolist(), params)
        except RunError as error:
            self._failure = self._failure or error
            raise

    def raise_any_failure(self) -> None:
        if self._failure:
            raise SamplerFailure(str(self._failure)) from None

    async def _whole_reply(self, prompt_ids: list[int], params: SamplingParams) -> Sample:
        """Sample a whole reply, deciding here where a stop string ends it.

        vLLM stops too early if it finds a stop string in the prompt, as it does after half of a character, and Tinker
        looks for none.
        """
        ids: list[int] = []
        logprobs: list[float] = []

        def holds_a_stop(length: int) -> bool:
            text = self._chat.decode(ids[:length], keep_special=True)
            return any(stop in text for stop in params.stop)

        while len(ids) < params.max_tokens:
            rest = replace(params, max_tokens=params.max_tokens - len(ids), seed=params.seed ^ len(ids))
            more, their_logprobs = await self._in_time(prompt_ids + ids, rest)
            if not 0 < len(more) == len(their_logprobs) <= rest.max_tokens:
                raise RunError(f"The sampler sent {len(more)} tokens with {len(their_logprobs)} log-probs.")
            if not all(map(math.isfinite, their_logprobs)):
                raise RunError("The sampler sent log-probs that are not finite: its weights are damaged or missing.")
            ids, logprobs = ids + more, logprobs + their_logprobs
            if params.stop and holds_a_stop(len(ids)):
                length = bisect_left(range(len(ids)), True, key=holds_a_stop)
                return Sample(ids[:length], logprobs[:length], "stop")
            if ids[-1] in self._chat.eos_ids:
                return Sample(ids, logprobs, "stop")
        return Sample(ids, logprobs, "length")

    async def _in_time(self, prompt_ids: list[int], params: SamplingParams) -> tuple[list[int], list[float]]:
        """Generate under the timeout, which restarts whenever any request is answered, so that one may queue."""
        limit, asked = self._timeout + SECONDS_PER_TOKEN * params.max_tokens, time.monotonic()
        answer = asyncio.ensure_future(self._generate(prompt_ids, params))
        try:
            while not answer.done():
                if (left := max(asked, self._last_answer) + limit - time.monotonic()) <= 0:
                    raise RunError(
                        f"The sampler has finished no reply for {limit:.0f} s. If it is only slow, raise "
                        "actor_rollout_ref.rollout.timeout."
                    )
                await asyncio.wait([answer], timeout=left if left < math.inf else None)
        finally:
            answer.cancel()
        self._last_answer = time.monotonic()
        return answer.result()

    @abstractmethod
    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> tuple[list[int], list[float]]:
        """Send one request, and return the sampled ids and their log-probs. Cancelling withdraws the request."""
