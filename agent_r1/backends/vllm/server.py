"""A vLLM server as the sampler: ids over HTTP, and weights through a folder that it and the learners see."""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.protocols.learner import Learners, TrainingSample
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.remote_sampler import RemoteSampler, blamed_on_the_sampler
from agent_r1.backends.vllm import process
from agent_r1.backends.vllm.images import ServerImages
from agent_r1.backends.vllm.server_checks import check_routes, check_server
from agent_r1.backends.vllm.settings import ROLLOUT, check_heads, check_rope, sampling_arguments, seeds_requests
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, RunError
from agent_r1.model_input import ModelInput
from agent_r1.services.http import ServiceClient, ServiceError, allow_many_connections

WEIGHTS_FOLDER = ".vllm-weights"
LOG_FILE = "vllm.log"
A_YEAR = 365 * 24 * 3600
HEALTH_SECONDS = 2
TRIAL_TOKENS = 16
ANOTHER_MODELS_GAP = 0.25
"""The log-prob gap, in nats per token, that shows a server to hold another model. bfloat16 explains far less."""


class ExportingLearners(Learners, Protocol):
    def save_for_sampler(self, folder: Path, dtype: str) -> None:
        """Write the policy for transformers in this dtype, or its adapter for peft."""

    def free_memory(self) -> None:
        """Free the GPU memory that the learners can spare, for a sampler that shares their GPU."""


class ServerSampler(RemoteSampler):
    def __init__(
        self, client: ServiceClient, chat: ChatFormat, timeout: float, is_seeded: bool, trains_vision: bool = False
    ) -> None:
        super().__init__(chat, timeout)
        self._is_seeded = is_seeded
        # A request may queue for long. What counts is whether any is answered.
        self._client = replace(client, timeout=A_YEAR)
        self._images, self._trains_vision = chat.vision and ServerImages(client, chat.vision), trains_vision
        self.adapter: str | None = None
        self.weights_name = ""

    async def _generate(self, prompt_ids: list[int], params: SamplingParams) -> tuple[list[int], list[float]]:
        request: dict[str, Any] = {
            "token_ids": prompt_ids,
            "sampling_params": sampling_arguments(params, self._chat, self._is_seeded) | {"logprobs": 0},
            "model": self.adapter,
            # No reload clears the prefix cache, and a reset does nothing while a request is still running.
            "cache_salt": self.weights_name,
        }
        if self._images and (vision := self._chat.vision) and min(prompt_ids) < 0:
            request["features"] = await self._images.features(
                np.array(prompt_ids), self.weights_name * self._trains_vision
            )
            request["token_ids"] = [vision.placeholder if token < 0 else token for token in prompt_ids]
        (reply,) = (await self._client.post("inference/v1/generate", request))["choices"]
        if reply["finish_reason"] not in ("stop", "length"):
            raise RunError(f"vLLM ended a reply as '{reply['finish_reason']}'. Does another run use this server?")
        return reply["token_ids"], [token["logprob"] for token in reply["logprobs"]["content"]]


class FolderSync:
    """Syncs weights to a vLLM server through a folder. The run's own sleeps during updates, as it may share a GPU."""

    def __init__(
        self,
        client: ServiceClient,
        sampler: ServerSampler,
        learners: ExportingLearners,
        config: Config,
        folder: Path,
        dtype: str,
    ) -> None:
        self._dtype = dtype
        self._written: int | None = None
        self._client = client
        self._sampler = sampler
        self._learners = learners
        self._folder = folder
        self._config = config
        self._uses_lora = config.actor_rollout_ref.model.lora_rank > 0
        self._is_ours = config.actor_rollout_ref.rollout.server == "start"
        self._is_trusted = self._is_ours
        self._seconds = 0.0

    def push(self, version: int | None = None) -> None:
        started = time.perf_counter()
        if version is None or version != self._written:
            self._learners.save_for_sampler(self._folder, self._dtype)
            self._written = version
        self._learners.free_memory()
        name = self._sampler.weights_name = f"agent_r1-{secrets.token_hex(8)}"
        if self._is_ours:
            self._tell("wake_up" if self._uses_lora else "wake_up?tags=weights")
        if self._uses_lora:
            self._unload_adapter()
            self._tell("v1/load_lora_adapter", lora_name=name, lora_path=str(self._folder))
            self._sampler.adapter = name
        else:
            self._tell("collective_rpc", method="reload_weights", kwargs={"weights_path": str(self._folder)})
            self._tell("wake_up?tags=kv_cache" if self._is_ours else "reset_prefix_cache")
        if not self._is_trusted:
            self._check_agreement()
        self._seconds += time.perf_counter() - started

    def release(self) -> None:
        self._sampler.raise_any_failure()
        if self._is_ours:
            # The second level drops the weights, which an adapter still needs.
            self._tell(f"sleep?level={1 if self._uses_lora else 2}")

    def take_metrics(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, 0.0
        return {"timing_s/sync": seconds}

    def close(self) -> None:
        if not self._is_ours:
            with suppress(RunError):
                self._unload_adapter()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _unload_adapter(self) -> None:
        if self._sampler.adapter:
            self._tell("v1/unload_lora_adapter", lora_name=self._sampler.adapter)

    def _tell(self, route: str, **body: Any) -> None:
        with blamed_on_the_sampler():
            asyncio.run(self._while_healthy(route, body))

    async def _while_healthy(self, route: str, body: dict[str, Any]) -> None:
        """Send a command while polling the server's health. If its engine dies, vLLM neither answers nor exits."""
        command = asyncio.ensure_future(self._client.command(route, body))
        while not (await asyncio.wait([command], timeout=HEALTH_SECONDS))[0]:
            try:
                await self._client.check("health")
            except ServiceError as error:
                raise RunError(f"vLLM's engine died during /{route}. See the server's log.") from error
        command.result()

    def _check_agreement(self) -> None:
        """Check an external server's log-probs against the policy's. It may hold another model, or another run's."""
        rollout, prompt = self._config.actor_rollout_ref.rollout, [1]
        length = min(TRIAL_TOKENS, self._config.data.max_response_length)
        reply = asyncio.run(
            self._sampler.sample(
                ModelInput.of(prompt), SamplingParams(max_tokens=length, temperature=rollout.temperature)
            )
        )
        row = TrainingSample(np.array(prompt + reply.token_ids), 1 + np.arange(len(reply.token_ids)), {})
        if (gap := np.abs(self._learners.policy.score([row])[0] - reply.logprobs).mean()) > ANOTHER_MODELS_GAP:
            raise ConfigError(
                f"The server at {rollout.server} disagrees with the policy by {gap:.2g} nats per token. "
                f"Start it afresh with {self._config.actor_rollout_ref.model.path}."
            )
        self._is_trusted = True


@contextmanager
def opened(
    config: Config, chat: ChatFormat, run_folder: Path, unopened: AbstractContextManager[ExportingLearners]
) -> Iterator[Backend]:
    """Start or join the vLLM server, check it, and only then open the learners and yield the back end."""
    rollout, longest = config.actor_rollout_ref.rollout, config.data.longest_row(chat.context_length)
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
    client = ServiceClient(str(rollout.server), rollout.timeout, headers)
    allow_many_connections()
    check_rope(config, longest)
    if config.actor_rollout_ref.model.lora_adapter_path:
        from agent_r1.engine.adapters import starting_adapter

        # Before the server takes minutes to start.
        starting_adapter(config.actor_rollout_ref.model)
    with ExitStack() as stack:
        if rollout.server == "start":
            check_heads(config, rollout.tensor_model_parallel_size)
            server = stack.enter_context(process.started(config, longest, run_folder / LOG_FILE))
            server.wait_until_listening()
            client = replace(client, url=server.url, check_alive=server.check_alive)
        settings = _settings_of(client)
        check_server(settings, config, longest)
        with suppress(ServiceError):  # It may have been started without its list of routes.
            check_routes(asyncio.run(client.get("openapi.json"))["paths"], config)
        sampler = ServerSampler(
            client, chat, rollout.timeout, seeds_requests(config), config.actor_rollout_ref.model.train_vision
        )
        sampler.cache_tokens = settings["cache_config"]["num_gpu_blocks"] * settings["cache_config"]["block_size"]
        learners = stack.enter_context(unopened)
        dtype = "bfloat16" if "bfloat16" in str(settings["model_config"]["dtype"]) else "float32"
        sync = FolderSync(client, sampler, learners, config, run_folder / WEIGHTS_FOLDER, dtype)
        stack.enter_context(closing(sync))
        sync.release()
        yield Backend(sampler, learners, sync)


def _settings_of(client: ServiceClient) -> dict[str, Any]:
    try:
        return asyncio.run(client.get("server_info", {"config_format": "json"}))["vllm_config"]
    except ServiceError as error:
        variables = " ".join(f"{name}={value}" for name, value in process.ROUTES_FOR_TRAINING.items())
        raise ConfigError(
            f"{error}\n{ROLLOUT}.server must be a `vllm serve` that was started with {variables}."
        ) from None
