"""Sampling on the service: ids in, ids and log-probs out."""

from bisect import bisect_left

import tinker

from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.backends.tinker.service import Service
from agent_r1.chat.format import ChatFormat
from agent_r1.errors import RunError
from agent_r1.model.sampler import Sample, SamplingParams

SEEDS = 2**31


class TinkerSampler(RemoteSampler):
    def __init__(self, service: Service, chat: ChatFormat) -> None:
        self._service = service
        self._chat = chat
        self.client: tinker.SamplingClient | None = None
        self.tokens_computed = 0

    async def _sample(self, prompt_ids: list[int], params: SamplingParams) -> Sample:
        assert self.client is not None, "sync() comes before sampling"
        answer = self.client.sample(tinker.ModelInput.from_ints(prompt_ids), 1, self._request(params))
        (reply,) = (await self._service.wait_async("sampling", answer)).sequences
        self.tokens_computed += len(prompt_ids) + len(reply.tokens)
        return self._checked(reply, params.stop)

    def _request(self, params: SamplingParams) -> tinker.SamplingParams:
        return tinker.SamplingParams(
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k or -1,
            seed=params.seed % SEEDS,
            # A request takes stop ids or stop strings, not both. So the strings are looked for in the reply.
            stop=sorted(self._chat.eos_ids) or None,
        )

    def _checked(self, reply: tinker.SampledSequence, stops: tuple[str, ...]) -> Sample:
        ids, logprobs = reply.tokens, reply.logprobs or []
        if not ids or len(logprobs) != len(ids):
            raise RunError(f"Tinker sent a reply of {len(ids)} tokens with {len(logprobs)} log-probs.")

        def holds_a_stop(length: int) -> bool:
            text = self._chat.decode(ids[:length], keep_special=True)
            return any(stop in text for stop in stops)

        if stops and holds_a_stop(len(ids)):
            length = bisect_left(range(len(ids)), True, key=holds_a_stop)
            return Sample(ids[:length], logprobs[:length], "stop")
        return Sample(ids, logprobs, "stop" if ids[-1] in self._chat.eos_ids else reply.stop_reason)
