"""The verl back end's checks before Ray starts."""

from collections.abc import Callable

import torch
from omegaconf import DictConfig, OmegaConf
from packaging.specifiers import SpecifierSet
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends import versions
from agent_r1.backends.verl.settings import (
    TRANSFORMERS_SAMPLER,
    has_flash_attention,
    sampler_name,
    verl_settings,
)
from agent_r1.backends.vllm import settings as vllm
from agent_r1.backends.vllm.server_checks import CPU_INSTALL_ADVICE
from agent_r1.backends.vllm.settings import ROLLOUT
from agent_r1.config.gpus import why_torch_sees_no_gpu
from agent_r1.config.pretrained import load_model_config
from agent_r1.config.schema import Config
from agent_r1.engine.multimodal import is_multimodal
from agent_r1.errors import ConfigError, install_advice

VERSIONS = {"verl": "==0.9.1", "transformers": ">=5.9,<5.11", "ray": ">=2.41", "fastapi": "", "cachetools": ""}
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


def check_config(config: Config, notify: Callable[[str], None]) -> None:
    """Refuse the settings that the verl back end cannot run. It needs neither verl nor a GPU."""
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    if not trainer.n_gpus_per_node:
        raise ConfigError("trainer.n_gpus_per_node is the number of ranks on a node, on CPUs too. Set it to 1 or more.")
    if rollout.server == "start" and config.trainer.cluster_address:
        raise ConfigError(
            f"{ROLLOUT}.server=start would take GPUs that the Ray cluster counts as free. Start `vllm serve` on GPUs "
            "outside that cluster, as docs/cluster.md shows, and give its URL."
        )
    if rollout.server:
        return
    _check_replica_size(config, rollout.tensor_model_parallel_size)
    if sampler_name(config) not in ("vllm", TRANSFORMERS_SAMPLER):
        raise ConfigError(f"{ROLLOUT}.name cannot be '{rollout.name}'. Choose from: vllm, {TRANSFORMERS_SAMPLER}.")
    if sampler_name(config) != rollout.name and "name" in rollout.model_fields_set:
        notify(
            f"A transformers sampler takes the place of {rollout.name}, which is not installed for CPUs. "
            + CPU_INSTALL_ADVICE
        )
    if sampler_name(config) == "vllm":
        vllm.check_sampling(config)
        if config.actor_rollout_ref.model.lora_alpha % 1:
            raise ConfigError("verl's vLLM replica takes only a whole number as actor_rollout_ref.model.lora_alpha.")


def check_machine(config: Config, notify: Callable[[str], None]) -> None:
    _check_versions(config)
    trainer = config.trainer
    if config.trainer.cluster_address is None:
        if trainer.nnodes > 1:
            raise ConfigError(
                f"trainer.nnodes={trainer.nnodes} needs a running Ray cluster. Start one as docs/cluster.md shows, "
                "and set trainer.ray_address=<host>:<port>."
            )
        if trainer.device == "cuda" and (found := torch.cuda.device_count()) < trainer.n_gpus_per_node:
            if not found and (reason := why_torch_sees_no_gpu()):
                raise ConfigError(f"This run asks for GPUs, but torch finds none. {reason}")
            remedy = (
                f"Set trainer.n_gpus_per_node={found}" if found else "Make a CPU test run with backend=verl profile=cpu"
            )
            raise ConfigError(
                f"This run asks for {trainer.n_gpus_per_node} GPUs, but torch finds {found}. {remedy}, or join a "
                "cluster with trainer.ray_address=<host>:<port>."
            )
    takes_tree = config.actor_rollout_ref.model.use_prefix_tree
    if trainer.device == "cuda" and not takes_tree and not has_flash_attention(config):
        notify("Training without FlashAttention, which needs bfloat16 and an install of its own: see docs/cluster.md.")


def check_model(config: Config, context_length: int | None) -> None:
    settings = verl_settings(config, context_length)
    rollout = settings.actor_rollout_ref.rollout
    width = rollout.tensor_model_parallel_size
    if not config.actor_rollout_ref.rollout.server:
        _check_replica_size(config, width * rollout.data_parallel_size * rollout.pipeline_model_parallel_size)
        vllm.check_heads(config, width)
    _check_policy(config)
    _check_critic(config)
    vllm.check_rope(config, config.data.longest_row(context_length))
    _check_passed_through(config, settings, config.data.longest_row(context_length))


def _check_policy(config: Config) -> None:
    policy = config.actor_rollout_ref.model
    model = load_model_config(policy.path, "actor_rollout_ref.model.path", policy.trust_remote_code).get_text_config()
    if not hasattr(model, "num_key_value_heads"):
        raise ConfigError(
            f"verl cannot load the {model.model_type} model {policy.path}, whose config has no num_key_value_heads. "
            "Use backend=local."
        )


def _check_critic(config: Config) -> None:
    if not ESTIMATORS.get(config.algorithm.adv_estimator).critic:
        return
    policy = config.actor_rollout_ref.model
    path = config.critic.model.path or policy.path
    model = load_model_config(path, "critic.model.path", policy.trust_remote_code)
    has_head = type(model) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING or hasattr(model, "auto_map")
    if is_multimodal(model) or not has_head:
        kind = "multimodal" if is_multimodal(model) else model.model_type
        raise ConfigError(
            f"verl cannot make a critic of the {kind} model {path}. Set critic.model.path to a text model with the "
            "same tokenizer that transformers can load for token classification, or choose an algorithm without "
            "a critic."
        )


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
    modes, mode = (
        vllm.exact_logprob_modes(config.actor_rollout_ref.rollout),
        settings.actor_rollout_ref.rollout.logprobs_mode,
    )
    if sampler_name(config) == "vllm" and mode not in modes:
        raise ConfigError(
            f"With verl.{ROLLOUT}.logprobs_mode={mode}, vLLM's log-probs are not the trainer's. Remove it."
        )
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
    on_gpus, on_vllm = config.trainer.device == "cuda", sampler_name(config) == "vllm"
    versions.require(VERSIONS, "The verl back end", install_advice("cluster" if on_gpus and on_vllm else "verl"))
    if on_vllm:
        versions.require(
            vllm.VERSIONS, "The verl back end", install_advice("cluster") if on_gpus else CPU_INSTALL_ADVICE
        )
    if (trl := versions.installed("trl")) and not SpecifierSet(TRL_THAT_VERL_TAKES).contains(trl, prereleases=True):
        raise ConfigError(f"verl cannot build a model while trl {trl} is installed. Run: pip uninstall trl")
