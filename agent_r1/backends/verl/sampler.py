"""Sampling on verl's replicas: ids in, ids and log-probs out."""

import asyncio
from typing import Any
from uuid import uuid4

import numpy as np
import ray

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.backends.verl.cluster import failures_explained
from agent_r1.backends.vllm.settings import sampling_arguments
from agent_r1.chat.format import ChatFormat
from agent_r1.errors import RunError


class ReplicaSampler(RemoteSampler):
    def __init__(self, router: Any, chat: ChatFormat, timeout: float, is_seeded: bool, is_vllm: bool = True) -> None:
        # `router` is verl's LLMServerClient. Its own `generate` cannot withdraw a request.
        super().__init__(chat, timeout)
        self._router, self._is_seeded, self._is_vllm = router, is_seeded, is_vllm
        self.weights_version = 0

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> tuple[list[int], list[float]]:
        with failures_explained("sampling"):
            output = await self._ask(prompt_ids, params)
        if output.stop_reason != "completed":
            raise RunError(f"A replica ended a reply as '{output.stop_reason}'.")
        if (version := output.extra_fields["global_steps"]) != self.weights_version:
            raise RunError(f"A replica sampled with the weights of sync {version}, not of sync {self.weights_version}.")
        return list(output.token_ids), list(output.log_probs or [])

    async def _ask(self, prompt_ids: list[int], params: SamplingParams) -> Any:
        arguments = sampling_arguments(params, self._chat, self._is_seeded) | {"logprobs": True}
        request = {"prompt_ids": prompt_ids, "sampling_params": arguments} | self._images_of(prompt_ids)
        name, server = await self._router._acquire_server(params.episode, **request)
        answer = server.generate.remote(request_id=uuid4().hex, **request)
        try:
            return await answer
        except asyncio.CancelledError:
            ray.cancel(answer)
            raise
        finally:
            self._router._release_server(name, params.episode)

    def _images_of(self, prompt_ids: list[int]) -> dict[str, Any]:
        """What a request needs for its images. vLLM expands their tokens itself, and our replica takes keyed ids."""
        vision, marks = self._chat.vision, self._chat.image_marks
        if vision is None or marks is None or min(prompt_ids) >= 0:
            return {}
        images = [image for image, _ in vision.spans(np.array(prompt_ids))]
        if not self._is_vllm:
            return {"images": images, "image_processor": vision.settings}
        shown = {"image_data": [image.pixels() for image in images], "mm_processor_kwargs": vision.settings}
        return shown | {"prompt_ids": marks.collapsed(np.array(prompt_ids))}
