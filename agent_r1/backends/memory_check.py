"""Saying how much memory a run will take before its model loads, and refusing one that cannot fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any

import psutil
import torch

from agent_r1.backends.memory_estimate import Estimate, Shape, estimate
from agent_r1.config.keys import in_full
from agent_r1.config.pretrained import load_model_config
from agent_r1.config.schema import Config
from agent_r1.engine.models import skeleton_of
from agent_r1.errors import ConfigError, Notify

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
MOST_REMEDIES = 3


def check_memory(config: Config, with_critic: bool, context_length: int | None, say: Notify) -> None:
    if config.backend_spec.service or (capacity := device_bytes(config)) is None:
        return None
    try:
        shapes = shapes_of(config, with_critic)
    except (ValueError, ImportError, OSError, AttributeError):
        return None  # Loading it will say what is wrong.
    longest = config.data.longest_row(context_length)

    def estimate_for(own: Config) -> Estimate:
        return estimate(own, shapes, longest, capacity, _shares_gpu_with_vllm(own))

    found, place = estimate_for(config), "this machine" if config.trainer.device == "cpu" else "each GPU"
    # verl's own settings, such as another optimizer or its offload policy, may save what is counted here.
    if found.least <= capacity or config.verl or not config.trainer.check_memory:
        return say(f"Memory: {found}, of {capacity / 1e9:.0f} GB on {place}.")
    raise ConfigError(
        f"This run needs {found}, and at least {found.least / 1e9:.1f} GB, but {place} has {capacity / 1e9:.1f} GB. "
        + _advice(
            config, lambda own: estimate_for(own).peak <= capacity, lambda own: estimate_for(own).least <= capacity
        )
        + "\nTo try it as it is, set trainer.check_memory=false."
    )


def device_bytes(config: Config) -> float | None:
    """The memory of one rank's device, or None if the devices may be on another machine."""
    if not config.backend_spec.in_process and (config.trainer.cluster_address or config.trainer.nnodes > 1):
        return None
    if config.trainer.device == "cuda":
        return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(CONTAINER_LIMIT.read_text()))
    return total / config.trainer.ranks


def shapes_of(config: Config, with_critic: bool) -> dict[str, Shape]:
    model = config.actor_rollout_ref.model
    paths = {"policy": model.path, "critic": with_critic and (config.critic.model.path or model.path)}
    paths["teacher"] = config.teacher.model.path or False
    trusted = model.trust_remote_code
    return {
        role: Shape(skeleton_of(load_model_config(str(path), f"The {role}", trusted), trusted))
        for role, path in paths.items()
        if path
    }


def _shares_gpu_with_vllm(config: Config) -> bool:
    rollout = config.actor_rollout_ref.rollout
    if config.trainer.device == "cpu" or config.sampler_shares_weights or rollout.server not in (None, "start"):
        return False
    return (
        rollout.server is None or config.trainer.ranks + rollout.tensor_model_parallel_size > torch.cuda.device_count()
    )


def _remedies(config: Config) -> Iterator[dict[str, Any]]:
    """Settings that save memory, starting with those that least change what is learned."""
    yield {"model.enable_gradient_checkpointing": True}
    if _shares_gpu_with_vllm(config):
        yield {"rollout.gpu_memory_utilization": 0.25}
    if not config.backend_spec.in_process:
        sections = ("actor.fsdp_config", "critic.model.fsdp_config")
        yield {f"{section}.{name}_offload": True for section in sections for name in ("param", "optimizer")}
    if config.trainer.device == "cuda" or torch.cpu._is_avx512_bf16_supported():
        yield {"model.dtype": "bfloat16"}
    lora = {} if config.actor_rollout_ref.model.lora_rank else {"model.lora_rank": 16}
    yield lora
    if config.sampler_shares_weights:
        yield lora | {"model.quantization": "nf4"}


def _advice(config: Config, *tests: Callable[[Config], bool]) -> str:
    remedies = list(_remedies(config))
    for fits in tests:
        for count in range(1, MOST_REMEDIES + 1):
            for chosen in combinations(remedies, count):
                settings = {key: value for remedy in chosen for key, value in remedy.items()}
                if fits(_with(config, settings)):
                    return f"It should fit with {' '.join(f'{key}={value}'.lower() for key, value in settings.items())}"
    return "Choose a smaller model, or share it among more GPUs with profile=cluster."


def _with(config: Config, settings: dict[str, Any]) -> Config:
    config = config.model_copy(deep=True)
    for key, value in settings.items():
        *sections, name = in_full(key).split(".")
        setattr(reduce(getattr, sections, config), name, value)
    return config
