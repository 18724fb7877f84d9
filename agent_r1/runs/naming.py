"""Where a run goes, and what must stay the same for it to be resumed."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent_r1.config.fields import as_list
from agent_r1.config.keys import flatten, without_secrets
from agent_r1.config.recipe import installed_recipes, read_recipe
from agent_r1.config.schema import Config


def identity(config: Config) -> dict[str, Any]:
    """The settings without which a checkpoint means something else, or does not load."""
    shards = {"trainer.nnodes * trainer.n_gpus_per_node": config.trainer.ranks} if config.backend == "verl" else {}
    # An implied name adds nothing to the estimator and the loss, and an older run has it as grpo.
    trained = _without(_what_is_trained(config), ["algorithm.name"] if config.algorithm._name_is_implied else [])
    return {"backend": config.backend} | trained | shards


def _what_is_trained(config: Config) -> dict[str, Any]:
    model = config.actor_rollout_ref.model
    trained = ("lora_alpha", "target_modules") if model.lora_rank else ("train_only",)
    # One value, so that adding the adapter or dropping it both show against a stored run, which may predate the key.
    adapter = f" with lora_adapter_path={_absolute(model.lora_adapter_path)}" if model.lora_adapter_path else ""
    return {
        "recipe.name": config.recipe.get("name"),
        "recipe.mode": config.recipe.get("mode"),
        "algorithm.name": config.algorithm.name,
        "algorithm.adv_estimator": config.algorithm.adv_estimator,
        "actor_rollout_ref.actor.policy_loss.loss_mode": config.actor_rollout_ref.actor.policy_loss.loss_mode,
        "actor_rollout_ref.model.path": _absolute(model.path) + adapter,
        **{f"actor_rollout_ref.model.{key}": getattr(model, key) for key in ("lora_rank", *trained)},
        "critic.model.path": config.critic.model.path and _absolute(config.critic.model.path),
    }


def run_directory(config: Config) -> Path:
    if config.trainer.default_local_dir:
        return Path(config.trainer.default_local_dir).expanduser().resolve()
    if config.algorithm._name_is_implied and (older := _default_directory(config, "grpo")).is_dir():
        return older
    return _default_directory(config, config.algorithm.name)


def _default_directory(config: Config, algorithm: str) -> Path:
    trainer = config.trainer
    agent, reward = config.actor_rollout_ref.rollout.agent, config.custom_reward_function
    recipe_name = config.recipe.get("name")
    resources = read_recipe(recipe_name).resources if recipe_name in installed_recipes() else ()
    sources = [*config.data.train_files, agent.agent_flow_config_path, reward.path]
    task = [
        [source and _absolute(source) for source in sources],
        reward.name,
        agent.default_agent_flow,
        _without(agent.flow_args, resources),
        *_optional_parts(config),
    ]
    recipe = _without(config.recipe, resources)
    trained = _what_is_trained(config) | {"algorithm.name": algorithm}
    distinguishing = json.dumps([trained, recipe, task, trainer.seed], sort_keys=True)
    model_name = Path(config.actor_rollout_ref.model.path).name
    parts = [recipe_name, config.recipe.get("mode"), algorithm, model_name]
    parts += [config.backend] if config.backend != "local" else []
    name = "-".join([*filter(None, parts), hashlib.sha256(distinguishing.encode()).hexdigest()[:6]])
    names = [trainer.project_name, trainer.experiment_name, name]
    return Path("runs", *(re.sub(r"[^\w.-]|^\.", "_", part) for part in names if part)).resolve()


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _optional_parts(config: Config) -> list[dict[str, Any]]:
    """Only what is set, so that a run without these keeps its folder."""
    agent = config.actor_rollout_ref.rollout.agent
    reader = {key: _located(key, value) for key, value in flatten(config.task_reader.source()).items()}
    roles = {name: role.model_dump(exclude={"api_key_env"}) for name, role in agent.roles.items()}
    arguments = without_secrets(flatten(config.custom_reward_function.reward_kwargs, "."))
    parts = {"task_reader": reader, "evaluator": agent.evaluator, "roles": roles, "reward_kwargs": arguments}
    parts |= {
        "warm_start": config.trainer.warm_start and not config.imitates,
        "teacher": config.teacher.model.path and _absolute(config.teacher.model.path),
    }
    return [{name: part} for name, part in parts.items() if part]


def _located(key: str, value: Any) -> Any:
    return [_absolute(name) for name in as_list(value)] if key.endswith(("_path", "_file")) else value


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
