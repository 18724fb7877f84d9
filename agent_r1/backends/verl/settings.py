"""Translating our config into verl's. Nothing here imports verl, so a mistake shows within seconds."""

import importlib.util
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from agent_r1.backends import versions
from agent_r1.backends.vllm.settings import WITHOUT_A_COMPILER, exact_logprob_modes
from agent_r1.config.actor import FSDPConfig, OptimConfig
from agent_r1.config.keys import flatten
from agent_r1.config.pretrained import absolute_path
from agent_r1.config.schema import Config

TRANSFORMERS_SAMPLER = "transformers"
NO_REPLICAS = "server"
Flat = dict[str, Any]


def verl_settings(config: Config, context_length: int | None = None) -> DictConfig:
    """verl's config: its `ppo_trainer` defaults, overridden by our keys, and then by those under `verl.`."""
    spec = importlib.util.find_spec("verl")
    assert spec is not None and spec.origin is not None
    settings = _composed(Path(spec.origin).parent / "trainer/config", "ppo_trainer")
    ours = {
        "actor_rollout_ref": {
            "model": _model(config, config.actor_rollout_ref.model.path) | _starting_adapter(config),
            "actor": _actor(config, context_length),
            "ref": _reference(config),
            "rollout": _rollout(config, context_length),
        },
        "critic": _critic(config),
        "data": config.data.model_dump(include={"max_prompt_length", "max_response_length"}),
        "trainer": config.trainer.model_dump(include={"nnodes", "n_gpus_per_node", "device"}),
    }
    for key, value in (flatten(ours) | flatten(config.verl)).items():
        OmegaConf.update(settings, key, value, force_add=True)
    return settings


def _composed(folder: Path, name: str) -> DictConfig:
    """Compose a Hydra config with a loader of its own. Hydra's global one may be the calling program's."""
    loader = ConfigLoaderImpl(create_config_search_path(str(folder)))
    settings = loader.load_configuration(name, [], RunMode.RUN, from_shell=False)
    with open_dict(settings):
        del settings["hydra"]
    return settings


def sampler_name(config: Config) -> str:
    """The engine of verl's sampling replicas. On a CPU it is vLLM only if the run names it and it is installed."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.server:
        return NO_REPLICAS
    asks_for_vllm = rollout.name == "vllm" and "name" in rollout.model_fields_set
    if config.trainer.device == "cuda" or (asks_for_vllm and versions.installed("vllm")):
        return rollout.name
    return TRANSFORMERS_SAMPLER


def takes_gpu_slots(config: Config) -> bool:
    """Whether the ranks request GPUs from Ray. verl's vLLM replica needs that even on a CPU, where they are fake."""
    return config.trainer.device == "cuda" or sampler_name(config) == "vllm"


def has_flash_attention(config: Config) -> bool:
    suits = config.trainer.device == "cuda" and config.actor_rollout_ref.model.dtype == "bfloat16"
    return suits and importlib.util.find_spec("flash_attn") is not None


def _model(config: Config, path: str) -> Flat:
    model = config.actor_rollout_ref.model
    same = {"lora_rank", "target_modules", "enable_gradient_checkpointing", "use_remove_padding", "trust_remote_code"}
    return model.model_dump(include=same) | {
        # verl's vLLM replica does not start on a float, even without LoRA.
        "lora_alpha": int(model.lora_alpha) if float(model.lora_alpha).is_integer() else model.lora_alpha,
        "path": absolute_path(path),
        "override_config.attn_implementation": "flash_attention_2" if has_flash_attention(config) else "sdpa",
    }


def _starting_adapter(config: Config) -> Flat:
    if not config.actor_rollout_ref.model.lora_adapter_path:
        return {}
    from agent_r1.engine.adapters import starting_adapter

    return {"lora_adapter_path": starting_adapter(config.actor_rollout_ref.model)}


def _fsdp(config: Config, fsdp: FSDPConfig) -> Flat:
    return fsdp.model_dump() | {
        "mixed_precision.param_dtype": config.actor_rollout_ref.model.dtype,
        "use_torch_compile": config.trainer.device == "cuda",
    }


def _optimizer(optim: OptimConfig) -> Flat:
    # The schedule is ours: each update sets the learning rate.
    return optim.model_dump(mode="json", include={"lr", "betas", "weight_decay", "clip_grad"})


def _actor(config: Config, context_length: int | None) -> Flat:
    actor = config.actor_rollout_ref.actor
    return {
        "strategy": "fsdp2",
        # A micro-batch size, where there is one, takes over in the worker. verl wants all roles to agree here.
        "use_dynamic_bsz": True,
        "ppo_micro_batch_size_per_gpu": actor.ppo_micro_batch_size_per_gpu,
        "ppo_max_token_len_per_gpu": max(actor.ppo_max_token_len_per_gpu, config.data.longest_row(context_length)),
        "optim": _optimizer(actor.optim),
        "fsdp_config": _fsdp(config, actor.fsdp_config),
    }


def _reference(config: Config) -> Flat:
    reference = config.actor_rollout_ref.ref
    return reference.model_dump() | {"fsdp_config": _fsdp(config, reference.fsdp_config)}


def _rollout(config: Config, context_length: int | None) -> Flat:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    same = {"n", "temperature", "top_p", "top_k", "tensor_model_parallel_size", "gpu_memory_utilization"}
    own = rollout.model_dump(include={*same, "log_prob_micro_batch_size_per_gpu"})
    if sampler_name(config) == "vllm":
        own["logprobs_mode"] = exact_logprob_modes(rollout)[0]
        own["engine_kwargs"] = {"vllm": WITHOUT_A_COMPILER}
    return own | {
        "name": sampler_name(config),
        "dtype": rollout.dtype or model.dtype,
        "seed": config.trainer.seed,
        "max_model_len": config.data.longest_row(context_length),
        # With LoRA only the adapter is sent, so the replicas read the base weights themselves.
        "load_format": "safetensors" if model.lora_rank else "dummy",
    }


def _critic(config: Config) -> Flat:
    critic, policy = config.critic, config.actor_rollout_ref.model
    own = critic.model.model_dump(include={"enable_gradient_checkpointing", "use_remove_padding"}, exclude_none=True)
    return {
        "strategy": "fsdp2",
        "ppo_micro_batch_size_per_gpu": critic.ppo_micro_batch_size_per_gpu,
        "ppo_max_token_len_per_gpu": "${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}",
        "model": _model(config, critic.model.path or policy.path) | own,
        "optim": _optimizer(critic.optim),
        "fsdp": _fsdp(config, critic.model.fsdp_config),
    }
