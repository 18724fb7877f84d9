"""Sampling on the service: ids in, ids and log-probs out."""

import tinker

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.backends.tinker.service import Service
from agent_r1.chat.format import ChatFormat

SEEDS = 2**31


class TinkerSampler(RemoteSampler):
    def __init__(self, service: Service, chat: ChatFormat) -> None:
        super().__init__(chat)
        self._service = service
        self.client: tinker.SamplingClient | None = None
        self.tokens_computed = 0

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> tuple[list[int], list[float]]:
        assert self.client is not None, "push() comes before sampling"
        answer = self.client.sample(tinker.ModelInput.from_ints(prompt_ids), 1, self._request(params))
        (reply,) = (await self._service.wait_async("sampling", answer)).sequences
        self.tokens_computed += len(prompt_ids) + len(reply.tokens)
        return list(reply.tokens), list(reply.logprobs or [])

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
