"""Starting the sampling replicas beside the ranks, and keeping their weights current."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from typing import Any

from verl.workers.rollout.llm_server import LLMServerManager

from agent_r1.backends.remote_sampler import blamed_on_the_sampler
from agent_r1.backends.verl.cluster import failures_explained, gather
from agent_r1.backends.verl.ranks import VerlLearners
from agent_r1.backends.verl.sampler import ReplicaSampler
from agent_r1.backends.verl.settings import sampler_name
from agent_r1.backends.vllm.settings import seeds_requests
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.errors import SamplerFailure


class Replicas:
    """The sampling replicas and their weight sync. They share the ranks' GPUs, and so sleep while those train."""

    def __init__(self, learners: VerlLearners, config: Config, chat: ChatFormat) -> None:
        self._learners = learners
        self._timeout = config.actor_rollout_ref.rollout.timeout
        self._seconds = 0.0
        with failures_explained("starting the replicas"), redirect_stdout(io.StringIO()):
            manager = LLMServerManager.create(config=learners.verl_settings, worker_group=learners.ranks)
        self.replicas = manager.get_replicas()
        is_seeded = seeds_requests(config) or sampler_name(config) != "vllm"
        self.sampler = ReplicaSampler(
            manager.get_client(), chat, self._timeout, is_seeded, sampler_name(config) == "vllm"
        )
        self.sampler.cache_tokens = sum(self._each("measuring the caches", _on_server(_cache_tokens)))
        self.release()

    def push(self, version: int | None = None) -> None:
        started = time.perf_counter()
        self._learners.free_memory()
        # A transfer that breaks off leaves ranks waiting for each other, and the run could not be saved.
        self._each("waking up", lambda replica: replica.servers[0].clear_kv_cache.remote())
        self.sampler.weights_version += 1
        with failures_explained("sending weights to the replicas"):
            gather(self._learners.ranks.update_weights(global_steps=self.sampler.weights_version, mode="naive"))
        self._seconds += time.perf_counter() - started

    def release(self) -> None:
        self.sampler.raise_any_failure()
        self._each("going to sleep", lambda replica: replica.sleep())

    def take_metrics(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, 0.0
        return {"timing_s/sync": seconds}

    def _each(self, doing: str, call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        async def all_of_them() -> list[Any]:
            return await asyncio.wait_for(asyncio.gather(*map(call, self.replicas)), self._timeout)

        try:
            with blamed_on_the_sampler(), failures_explained(doing):
                return asyncio.run(all_of_them())
        except TimeoutError:
            raise SamplerFailure(
                f"A replica gave no answer for {self._timeout:g} s while {doing}. If it is only slow, raise "
                "actor_rollout_ref.rollout.timeout."
            ) from None


def _on_server(function: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    return lambda replica: replica.servers[0].__ray_call__.remote(function)


def _cache_tokens(server: Any) -> int:
    if server.config.name != "vllm":
        return server.engine.capacity
    cache = server.engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size
