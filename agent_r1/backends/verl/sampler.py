"""Sampling through verl's server manager: ids in, ids and log-probs out."""

from typing import Any

from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.backends.verl.cluster import failures_explained
from agent_r1.chat.format import ChatFormat
from agent_r1.errors import RunError
from agent_r1.model.sampler import Sample, SamplingParams


class ReplicaSampler(RemoteSampler):
    def __init__(self, client: Any, chat: ChatFormat, seeded: bool) -> None:
        self._client = client
        self._chat = chat
        self._seeded = seeded
        self.weights_version = 0

    async def _sample(self, prompt_ids: list[int], params: SamplingParams) -> Sample:
        with failures_explained("sampling"):
            request = self._request(params)
            output = await self._client.generate(params.episode, prompt_ids=prompt_ids, sampling_params=request)
        return self._checked(output, params)

    def _request(self, params: SamplingParams) -> dict[str, Any]:
        """Arguments of vLLM's SamplingParams."""
        return {
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "logprobs": True,
            "stop_token_ids": sorted(self._chat.eos_ids),
            "stop": list(params.stop),
            "detokenize": bool(params.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            # vLLM draws for seeded requests one at a time.
            "seed": params.seed if self._seeded else None,
        }

    def _checked(self, output: Any, params: SamplingParams) -> Sample:
        ids, version = list(output.token_ids), output.extra_fields["global_steps"]
        if output.stop_reason != "completed" or not ids or len(output.log_probs or ()) != len(ids):
            raise RunError(f"A replica ended a reply as '{output.stop_reason}', or gave it no log-probs.")
        if version != self.weights_version:
            raise RunError(f"A replica sampled with the weights of sync {version}, not of sync {self.weights_version}.")
        # verl calls a reply that was cut off "completed" too.
        text = self._chat.decode(ids, keep_special=True) if params.stop else ""
        stopped = ids[-1] in self._chat.eos_ids or any(stop in text for stop in params.stop)
        return Sample(ids, output.log_probs, "stop" if stopped else "length")
