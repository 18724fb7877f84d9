"""The local back end's sampler as a verl replica, in vLLM's place."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from transformers import AutoConfig, AutoTokenizer
from verl.utils.device import get_device_name
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.verl.settings import TRANSFORMERS_SAMPLER
from agent_r1.chat.vision import Vision
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.engine_choice import engine_without_tree
from agent_r1.engine.engines import TreeEngine
from agent_r1.engine.images import ImageEncoder
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.models import auto_class, load_model
from agent_r1.engine.sampler import LocalSampler
from agent_r1.model_input import ModelInput

CACHED_ROWS = 64
CACHE_BYTES_WITHOUT_TREE = 4e9


def _server_name(replica_rank: int) -> str:
    return f"{TRANSFORMERS_SAMPLER}_server_{replica_rank}"


class Server:
    def __init__(self, config: Any, path: str, trust_remote_code: bool = False) -> None:
        self.config, device = config, get_device_name()
        if config.load_format == "dummy":
            # As vLLM starts: a sync that does not arrive then shows.
            shape = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
            model = auto_class(shape).from_config(shape, dtype=torch.float32, trust_remote_code=trust_remote_code)
            self._model = model.to(device).eval()
        else:
            self._model = load_model(path, device, trust_remote_code)
        uses_tree = enable_tree(self._model, config.max_model_len) is None
        self._path, self._trust = path, trust_remote_code
        runner = self._runner = ModelRunner(
            self._model, uses_tree, config.max_num_batched_tokens, dtype=getattr(torch, config.dtype)
        )
        self.engine = (
            TreeEngine(runner, CACHED_ROWS * config.max_model_len)
            if uses_tree
            else engine_without_tree(runner, CACHE_BYTES_WITHOUT_TREE)
        )
        self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        self._executor = ThreadPoolExecutor(1, "torch")
        self._sampler: LocalSampler | None = None
        self._adapter: Any = None
        self._version: int | None = None
        self._awake = True

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_processor: dict[str, Any] | None = None,
        **_: Any,
    ) -> TokenOutput:
        """The prompt's images are among the other arguments, which keep them alive."""
        if not self._awake:
            raise RuntimeError("The replica is asleep.")
        if self._sampler is None:
            eos_ids = sampling_params["stop_token_ids"]
            banned = tuple(sampling_params.get("logit_bias", ()))
            self._sampler = LocalSampler(self.engine, eos_ids, self._tokenizer.decode, self._executor, banned)
        if image_processor is not None and self._runner.images is None:
            settings = ModelConfig(image_processor=image_processor, trust_remote_code=self._trust)
            vision = Vision(self._path, self._model.config, settings)
            self._runner.images = ImageEncoder(vision, settings.image_cache_gb * 1e9, True, self._runner.dtype)
        same = {name: sampling_params[name] for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")}
        params = SamplingParams(**same, stop=tuple(sampling_params["stop"]))
        sample = await self._sampler.sample(ModelInput.of(prompt_ids), params)
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=sample.logprobs,
            stop_reason="completed",
            extra_fields={"global_steps": self._version},
        )

    async def load(self, weights: dict[str, torch.Tensor], lora: dict[str, Any] | None, version: int) -> None:
        if lora is None:
            self._model.load_state_dict(weights)
        else:
            from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

            self._adapter = self._adapter or get_peft_model(self._model, LoraConfig(**lora)).eval()
            set_peft_model_state_dict(self._adapter, weights)
        self._version = version

    async def clear_kv_cache(self) -> None:
        """Do nothing: `sleep` has already dropped the cache."""

    async def wake_up(self) -> None:
        self._awake = True

    async def sleep(self) -> None:
        self._awake = False
        if self._sampler:
            # Episodes that timed out may have left requests behind.
            await self._sampler.drain()
            self._sampler.drop_cache()


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        first = self.workers[0]
        node, devices = await asyncio.gather(
            first.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()),
            first.get_cuda_visible_devices.remote(),
        )
        on_its_gpu = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": devices}
        server = ray.remote(Server).options(
            name=_server_name(self.replica_rank),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": on_its_gpu if get_device_name() == "cuda" else {}},
            max_concurrency=10 * self.max_concurrency,
        )
        self._server_handle: Any = server.remote(
            self.config, self.model_config.path, self.model_config.trust_remote_code
        )
        self._server_address = _server_name(self.replica_rank)
        self.servers = [self._server_handle]
        await self._server_handle.wake_up.remote()


class Adapter(base.BaseRollout):
    """A training rank's link to its replica. Of the ranks that share a replica, only the first calls it."""

    async def _tell(self, method: str, *args: Any) -> None:
        mesh = self.device_mesh
        if mesh["infer_tp"].get_local_rank() == mesh["infer_pp"].get_local_rank() == 0:
            await getattr(ray.get_actor(_server_name(mesh["dp"].get_local_rank())), method).remote(*args)

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], peft_config: Any, global_steps: int, **_: Any
    ) -> None:
        # Gathering the weights takes every rank.
        whole = {name: weight.detach().to("cpu", copy=True) for name, weight in weights}
        await self._tell("load", whole, peft_config, global_steps)

    async def resume(self, tags: list[str]) -> None:
        if "kv_cache" in tags:
            await self._tell("wake_up")

    async def release(self) -> None:
        await self._tell("sleep")


RolloutReplicaRegistry.register(TRANSFORMERS_SAMPLER, lambda: Replica)
# verl has no public way to add an adapter.
base._ROLLOUT_REGISTRY[TRANSFORMERS_SAMPLER, "async"] = f"{__name__}.Adapter"
