"""Where a run goes, and what must stay the same for it to be resumed."""

import glob
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from agent_r1.config.fields import as_list
from agent_r1.config.keys import IGNORED_BY_ALL, flatten
from agent_r1.config.load import DTYPE, as_stored
from agent_r1.config.recipe import installed_recipes, read_recipe
from agent_r1.config.schema import Config
from agent_r1.config.secrets import without_secrets
from agent_r1.config.task_sources import by_source, key_in_source
from agent_r1.config.yaml_files import read_yaml

NOT_ABOUT_LEARNING = (
    *("trainer.*", "profile", "imports", "verl.*", "tinker.*", "data.val_*", "*.val_kwargs.*", "*timeout", "*_gb"),
    *("*_per_gpu", "*.fsdp_config.*", "*.enable_gradient_checkpointing", "*.use_prefix_tree", "*.use_remove_padding"),
    *("*.trust_remote_code", "*.tool_format", "*.rollout.name", "*.rollout.server*", "*.tensor_model_parallel_size"),
    *(
        "*.gpu_memory_utilization",
        "*.agent.max_concurrency",
        "*.agent.isolation",
        "*.max_processes",
        "data.raw_columns",
        "critic.enable",
    ),
)
"""Any other setting, also a future one, makes another run."""
IN_THE_TASKS_NAME = (
    *(
        "recipe.*",
        "task_reader.*",
        "custom_reward_function.*",
        "algorithm.name",
        "data.train_files",
        "*_path",
        "*.path",
    ),
    *("*.flow_args.*", "*.agent.roles.*", "*.default_agent_flow", "*.agent.evaluator", "*.agent.group_reward"),
    *("*.lora_alpha", "*.target_modules", "*.train_only"),
)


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
    if same := [folder for folder, differences in similar_runs(config).items() if not differences]:
        return same[0]
    task = _task_directory(config, config.algorithm.name, _masked)
    return task.with_name(f"{task.name}-{_digest(_how_it_learns(config), 4)}")


def similar_runs(config: Config) -> dict[Path, list[str]]:
    """The default folders with this task and model, each with the settings in which it learns otherwise.

    They are compared by what they store, and not by name, so that a later release with more settings still finds them.
    """
    names = ["grpo"] * config.algorithm._name_is_implied + [config.algorithm.name]
    # Without secrets, both ways give one name.
    tasks = dict.fromkeys(_task_directory(config, name, secrets) for name in names for secrets in (dict, _masked))
    files = [file for task in tasks for file in sorted(task.parent.glob(f"{glob.escape(task.name)}*/config.yaml"))]
    return {file.parent: _differences(config, flatten(read_yaml(file))) for file in files}


def _differences(config: Config, stored: dict[str, Any]) -> list[str]:
    ours = _how_it_learns(config)
    theirs = _learning(flatten(Config().model_dump(mode="json")) | without_secrets(stored))
    keys = (ours.keys() | theirs.keys()) - ({DTYPE} if config.actor_rollout_ref.model._dtype_is_auto else set())
    return [f"{key}={theirs.get(key)}" for key in sorted(keys) if ours.get(key) != theirs.get(key)]


def _how_it_learns(config: Config) -> dict[str, Any]:
    return _learning(as_stored(config))


def _learning(settings: dict[str, Any]) -> dict[str, Any]:
    others: tuple[str, ...] = (*NOT_ABOUT_LEARNING, *IN_THE_TASKS_NAME, *IGNORED_BY_ALL)
    others += () if settings["algorithm.adv_estimator"] == "imitation" else ("data.demonstrator",)
    return {
        key: value
        for key, value in settings.items()
        if key in ("trainer.critic_warmup", "trainer.max_staleness")
        or not any(fnmatchcase(key_in_source(key), pattern) for pattern in others)
    }


def _masked(settings: dict[str, Any]) -> dict[str, Any]:
    flat = flatten(settings, ".")
    return settings if without_secrets(flat) == flat else without_secrets(flat)


def _digest(value: Any, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def _task_directory(config: Config, algorithm: str, secrets: Callable[[dict[str, Any]], dict[str, Any]]) -> Path:
    """The first release hashed secrets too, so that a new key lost the run."""
    trainer = config.trainer
    agent, reward = config.actor_rollout_ref.rollout.agent, config.custom_reward_function
    recipe_name = config.recipe.get("name")
    resources = read_recipe(recipe_name).resources if recipe_name in installed_recipes() else ()
    sources = [*config.data.train_files, agent.agent_flow_config_path, reward.path]
    task = [
        [source and _absolute(source) for source in sources],
        reward.name,
        agent.default_agent_flow,
        secrets(_without(agent.flow_args, resources)),
        *_optional_parts(config),
    ]
    recipe = secrets(_without(config.recipe, resources))
    trained = _what_is_trained(config) | {"algorithm.name": algorithm}
    model_name = Path(config.actor_rollout_ref.model.path).name
    parts = [recipe_name, config.recipe.get("mode"), algorithm, model_name]
    parts += [config.backend] if config.backend != "local" else []
    name = "-".join([*filter(None, parts), _digest([trained, recipe, task, trainer.seed], 6)])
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
    parts: dict[str, Any] = {"task_reader": reader, "evaluator": agent.evaluator, "roles": roles}
    parts |= {
        "reward_kwargs": arguments,
        "group_reward": agent.group_reward,
        "task_sources": {
            name: _task_directory(own, "", _masked).name for name, own in by_source(config).items() if name
        },
        "warm_start": config.trainer.warm_start and not config.imitates,
        "teacher": config.teacher.model.path and _absolute(config.teacher.model.path),
    }
    return [{name: part} for name, part in parts.items() if part]


def _located(key: str, value: Any) -> Any:
    return [_absolute(name) for name in as_list(value)] if key.endswith(("_path", "_file")) else value


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
