"""What can be checked before Ray starts."""

import os
from collections.abc import Callable
from importlib import metadata

import torch
from omegaconf import DictConfig, OmegaConf
from packaging.specifiers import SpecifierSet

from agent_r1.backends.verl.settings import (
    ROLLOUT,
    TRANSFORMERS_SAMPLER,
    has_flash_attention,
    sampler_name,
    verl_settings,
)
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, install_advice
from agent_r1.model.pretrained import load_model_config

VERSIONS = {"verl": "==0.9.1", "transformers": ">=5.9,<5.11", "ray": ">=2.41", "fastapi": "", "cachetools": ""}
VLLM_VERSIONS = {"vllm": "==0.24.*"}
TRL_THAT_VERL_TAKES = "<1"
LENGTH_KEYS = (
    f"{ROLLOUT}.max_model_len",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
    "critic.ppo_max_token_len_per_gpu",
)
SEQUENCE_PARALLEL_KEYS = tuple(
    f"{section}.ulysses_sequence_parallel_size"
    for section in (
        *(f"actor_rollout_ref.{role}{part}" for role in ("actor", "ref") for part in ("", ".fsdp_config")),
        "critic.fsdp",
    )
)


def ray_address(config: Config) -> str | None:
    address = config.trainer.ray_address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def check_config(config: Config, notify: Callable[[str], None]) -> None:
    """Needs neither verl nor a GPU."""
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    if not trainer.n_gpus_per_node:
        raise ConfigError("trainer.n_gpus_per_node is the number of ranks on a node, on CPUs too. Set it to 1 or more.")
    _check_replica_size(config, rollout.tensor_model_parallel_size)
    if sampler_name(config) not in ("vllm", TRANSFORMERS_SAMPLER):
        raise ConfigError(f"{ROLLOUT}.name cannot be '{rollout.name}'. Choose from: vllm, {TRANSFORMERS_SAMPLER}.")
    if sampler_name(config) != rollout.name and "name" in rollout.model_fields_set:
        notify(f"On a CPU, a transformers sampler takes the place of {rollout.name}.")
    if sampler_name(config) == "vllm":
        _check_vllm_sampling(config, notify)


def _check_vllm_sampling(config: Config, notify: Callable[[str], None]) -> None:
    rollout = config.actor_rollout_ref.rollout
    # vLLM refuses a higher temperature, and raises a lower one without telling the trainer.
    if not 0.01 <= rollout.temperature <= 2 or rollout.val_kwargs.temperature > 2:
        raise ConfigError(f"vLLM samples at temperatures from 0.01 to 2. Change {ROLLOUT}.temperature or val_kwargs.")
    if rollout.top_p < 1 or rollout.top_k > 0:
        notify("vLLM reports log-probs after top_p and top_k, so rollout/logprob_gap will include their effect.")


def check_machine(config: Config, notify: Callable[[str], None]) -> None:
    _check_versions(config)
    trainer = config.trainer
    if ray_address(config) is None:
        if trainer.nnodes > 1:
            raise ConfigError(
                f"trainer.nnodes={trainer.nnodes} needs a running Ray cluster. Start one as docs/cluster.md shows, "
                "and set trainer.ray_address=<host>:<port>."
            )
        if trainer.device == "cuda" and (found := torch.cuda.device_count()) < trainer.n_gpus_per_node:
            remedy = f"Set trainer.n_gpus_per_node={found}" if found else "Rehearse with backend=verl profile=cpu"
            raise ConfigError(
                f"This run asks for {trainer.n_gpus_per_node} GPUs, but torch finds {found}. {remedy}, or join a "
                "cluster with trainer.ray_address=<host>:<port>."
            )
    if trainer.device == "cuda" and not has_flash_attention(config):
        notify("Training without FlashAttention, which needs bfloat16 and an install of its own: see docs/cluster.md.")


def check_model(config: Config, context_length: int | None) -> None:
    settings = verl_settings(config, context_length)
    rollout = settings.actor_rollout_ref.rollout
    width = rollout.tensor_model_parallel_size
    _check_replica_size(config, width * rollout.data_parallel_size * rollout.pipeline_model_parallel_size)
    model = load_model_config(config.actor_rollout_ref.model.path, "actor_rollout_ref.model.path").get_text_config()
    if getattr(model, "num_attention_heads", width) % width:
        raise ConfigError(
            f"{ROLLOUT}.tensor_model_parallel_size={width} does not divide the model's {model.num_attention_heads} "
            "attention heads. Choose a size that does."
        )
    _check_passed_through(config, settings, config.data.longest_row(context_length))


def _check_replica_size(config: Config, size: int) -> None:
    per_node, ranks = config.trainer.n_gpus_per_node, config.trainer.ranks
    if ranks % size or max(size, per_node) % min(size, per_node):
        raise ConfigError(
            f"A sampling replica of {size} GPUs does not fit evenly on {config.trainer.nnodes} x {per_node}. Set "
            f"{ROLLOUT}.tensor_model_parallel_size to a divisor of trainer.n_gpus_per_node."
        )


def _check_passed_through(config: Config, settings: DictConfig, longest: int) -> None:
    if settings.actor_rollout_ref.rollout.temperature != config.actor_rollout_ref.rollout.temperature:
        raise ConfigError(f"verl.{ROLLOUT}.temperature would reach only the trainer. Set {ROLLOUT}.temperature.")
    for key in LENGTH_KEYS:
        if (length := OmegaConf.select(settings, key)) is not None and length < longest:
            raise ConfigError(
                f"verl.{key}={length} is less than the {longest} tokens that a prompt and its reply may have. "
                "Raise it, or lower data.max_prompt_length or data.max_response_length."
            )
    for key in SEQUENCE_PARALLEL_KEYS:
        size = OmegaConf.select(settings, key)
        if config.trainer.ranks % size:
            raise ConfigError(f"verl.{key}={size} does not divide the {config.trainer.ranks} ranks. Choose a divisor.")
        if size > 1 and not has_flash_attention(config):
            raise ConfigError(f"verl.{key}={size} needs FlashAttention on GPUs. Install it, or set the size to 1.")
    for key in ("actor_rollout_ref.actor.strategy", "critic.strategy"):
        if OmegaConf.select(settings, key) != "fsdp2":
            raise ConfigError(f"verl.{key} can only be fsdp2. Remove it.")


def _check_versions(config: Config) -> None:
    on_vllm = sampler_name(config) == "vllm"
    for package, wanted in (VERSIONS | (VLLM_VERSIONS if on_vllm else {})).items():
        found = _version(package)
        if found is None or not SpecifierSet(wanted).contains(found, prereleases=True):
            raise ConfigError(
                f"The verl back end needs {package}{wanted}, but {found or 'none'} is installed. "
                + install_advice("cluster" if on_vllm else "verl")
            )
    if (trl := _version("trl")) and not SpecifierSet(TRL_THAT_VERL_TAKES).contains(trl, prereleases=True):
        raise ConfigError(f"verl cannot build a model while trl {trl} is installed. Run: pip uninstall trl")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
