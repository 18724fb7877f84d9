"""Translating commands for verl and Agent-R1 into our settings. docs/migrating.md is the user's side of this."""

import logging
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import ConfigError

ACTOR = "actor_rollout_ref.actor"
FLOW_FILE = "actor_rollout_ref.rollout.agent.agent_flow_config_path"
REWARD_FILE = "custom_reward_function.path"
NESTED_IN_VERL = ("reward.custom_reward_function.", "reward.reward_model.enable")
WITHOUT_EFFECT = (
    *(f"{role}.use_dynamic_bsz" for role in (ACTOR, "critic")),
    *(f"actor_rollout_ref.*.log_prob_{name}" for name in ("use_dynamic_bsz", "max_token_len_per_gpu")),
    *(f"actor_rollout_ref.rollout.{name}" for name in ("mode", "multi_turn.enable")),
    *(f"critic.{name}_max_token_len_per_gpu" for name in ("ppo", "forward")),
    *(f"data.{name}" for name in ("val_batch_size", "dataloader_num_workers", "filter_overlong_prompts_workers")),
    *(f"trainer.{name}" for name in ("balance_batch", "log_val_generations", "rollout_data_dir")),
)


def respell(flat: dict[str, Any], source: str) -> dict[str, Any]:
    """The settings without verl's keys that have no effect here, and with `clip_ratio` as its two bounds."""
    if idle := [key for key in flat if any(fnmatchcase(key, pattern) for pattern in WITHOUT_EFFECT)]:
        logging.getLogger(__name__).warning("Ignored in %s, as verl's own: %s.", source, ", ".join(idle))
    flat = {key: value for key, value in flat.items() if key not in idle}
    if f"{ACTOR}.clip_ratio" not in flat:
        return flat
    both = flat.pop(f"{ACTOR}.clip_ratio")
    return flat | {
        key: both for key in (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high") if flat.get(key) is None
    }


def implied_algorithm(settings: dict[str, Any]) -> str | None:
    """The algorithm that a verl command implies by its estimator and loss, since verl has no `algorithm=`."""
    if (estimator := settings.get("algorithm.adv_estimator")) is None:
        return None
    by_step_ratio = settings.get(f"{ACTOR}.policy_loss.loss_mode") == "gspo"
    names = {"gae": "steppo", "grpo": "gspo"} if by_step_ratio else {"gae": "ppo"}
    return (names | {"token_gae": "ppo"}).get(str(estimator), str(estimator))


def with_recipe_files(settings: dict[str, Any], recipe: str | None) -> dict[str, Any]:
    """The settings with Agent-R1's paths to recipe files, where those are missing, mapped to our recipe."""
    settings = dict(settings)
    reward, flows = (Path(str(settings.get(key))).expanduser() for key in (REWARD_FILE, FLOW_FILE))
    if not reward.exists() and (owner := _recipe_holding(reward, r"reward_fn\.py")) and owner == recipe:
        settings[REWARD_FILE] = f"recipes.{recipe}.reward_fn"
    owner = _recipe_holding(flows, r"base\w*\.yaml")
    if owner and not (flows.exists() and isinstance(read_yaml(flows), list)):
        if owner != recipe:
            raise ConfigError(f"{FLOW_FILE}={flows} stands for the recipe {owner}. Set recipe={owner}.")
        settings[FLOW_FILE] = None
        # Only Agent-R1's commands name this file, and their mini-batches count steps.
        settings.setdefault(f"{ACTOR}.ppo_mini_batch_unit", "steps")
    return settings


def _recipe_holding(path: Path, file_name: str) -> str | None:
    match = re.search(rf"(?:^|/)recipes?/(\w+)/{file_name}$", path.as_posix())
    return match[1] if match else None
