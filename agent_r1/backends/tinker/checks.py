"""The Tinker back end's checks before the service is contacted."""

import os
from collections.abc import Callable

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends import versions
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, install_advice

OLDEST_SDK = "0.43"


def check_config(config: Config, notify: Callable[[str], None]) -> None:
    """Refuse the settings that Tinker cannot run. It needs neither the SDK nor a key."""
    model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    if ESTIMATORS.get(config.algorithm.adv_estimator).critic:
        raise ConfigError(
            f"algorithm.adv_estimator={config.algorithm.adv_estimator} needs a critic, which Tinker cannot train. "
            "Choose algorithm=grpo, rloo, reinforce, reinforce_plus_plus, gspo or gigpo, or use backend=local or verl."
        )
    if model.lora_adapter_path:
        raise ConfigError(
            "Tinker cannot start from an adapter of yours. Remove actor_rollout_ref.model.lora_adapter_path, "
            "or use backend=local or verl."
        )
    if not model.lora_rank:
        raise ConfigError("Tinker trains only LoRA adapters. Set actor_rollout_ref.model.lora_rank, to 32 for example.")
    if model.target_modules != "all-linear":
        raise ConfigError(
            "On Tinker, adapters go on all attention and MLP layers. "
            "Set actor_rollout_ref.model.target_modules=all-linear."
        )
    if rollout.temperature != 1:
        raise ConfigError(
            "Tinker's trainer takes log-probs at temperature 1, so replies sampled at another would be off-policy. "
            "Set actor_rollout_ref.rollout.temperature=1."
        )
    if config.actor_rollout_ref.actor.entropy_coeff:
        notify(
            "Tinker gives no entropy, so actor_rollout_ref.actor.entropy_coeff acts on an estimate from the sampled "
            "tokens, which is noisier. Set it to 0 to train without that term."
        )


def check_machine(config: Config, notify: Callable[[str], None]) -> None:
    versions.require({"tinker": f">={OLDEST_SDK}"}, "The tinker back end", install_advice("tinker"))
    if not os.environ.get("TINKER_API_KEY"):
        raise ConfigError("The tinker back end needs your API key. Run: export TINKER_API_KEY=<key>")
