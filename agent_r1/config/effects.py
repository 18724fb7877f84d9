"""A run's settings by what they change: what is learned, what validation measures, or neither."""

import json
import os
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from agent_r1.config.fields import Effect
from agent_r1.config.keys import default_settings, is_users
from agent_r1.config.load import flat_settings
from agent_r1.config.recipe import FLOW_ARGS, installed_recipes, read_recipe
from agent_r1.config.schema import Config, TaskSourceConfig
from agent_r1.config.secrets import with_secrets_hashed
from agent_r1.config.task_sources import key_in_source

MODEL = "actor_rollout_ref.model"
LORA_KEYS = ("lora_alpha", "target_modules")
NAMES_A_FILE = ("path", "_files", "_file")


@cache
def effect_of(key: str) -> Effect:
    """The effect of a key: that of its innermost marked section or setting. A user's own key has its section's."""
    effect, names = Effect.BOTH, iter(key_in_source(key).split("."))
    kind: Any = TaskSourceConfig if key_in_source(key) == "weight" else Config
    while field := getattr(kind, "model_fields", {}).get(next(names, "")):
        effect, kind = next((mark for mark in field.metadata if isinstance(mark, Effect)), effect), field.annotation
        if get_origin(kind) is dict and next(names, ""):
            kind = get_args(kind)[1]
    return effect


def effective_settings(config: Config) -> dict[str, Any]:
    """The settings that change a result, in a form that is equal wherever their meaning is."""
    return effective(flat_settings(config) | config._from_environment, config._secrets)


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's settings, with defaults for the keys that were added since it was written."""
    flat = {**default_settings(), **settings}
    unused = _unused(flat)
    return {key: value for key, value in flat.items() if key in settings or _counts(key, unused)}


def _counts(key: str, unused: Collection[str]) -> bool:
    return effect_of(key) is not Effect.NONE and key not in unused and key_in_source(key) not in unused


def _unused(flat: Mapping[str, Any]) -> list[str]:
    return [
        "trainer.warm_start" if flat["algorithm.adv_estimator"] == "imitation" else "data.demonstrator",
        *(f"{MODEL}.{key}" for key in (["train_only"] if flat[f"{MODEL}.lora_rank"] else LORA_KEYS)),
    ]


def effective(flat: Mapping[str, Any], secrets: Collection[str] = ()) -> dict[str, Any]:
    """Like `effective_settings`, for the flat settings of a config.yaml."""
    flat = {**default_settings(), **flat}
    unused = {*_unused(flat), *_resources(flat)}
    kept = {
        key: _located(value) if key.endswith(NAMES_A_FILE) and not is_users(key) else value
        for key, value in flat.items()
        if _counts(key, unused)
    }
    if kept["task_reader.type"] == "jsonl_dataset_file":
        kept["task_reader.type"] = "dataset_file"
    return json.loads(json.dumps(with_secrets_hashed(kept, secrets)))


def _resources(flat: Mapping[str, Any]) -> list[str]:
    """The keys that recipes declare as `resources`, which change no result, and their flow arguments."""
    names = {key.removesuffix("recipe.name"): name for key, name in flat.items() if key_in_source(key) == "recipe.name"}
    return [
        f"{source}{section}.{key}"
        for source, name in names.items()
        for key in (read_recipe(name).resources if name in installed_recipes() else ())
        for section in ("recipe", FLOW_ARGS)
    ]


def _located(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_located, value))
    if not isinstance(value, str) or not value:
        return value
    return full_path(value) if Path(value).expanduser().exists() else value


def full_path(name: str) -> str:
    """The absolute path with links resolved, unless it goes through a run's `best`, whose target moves."""
    path = Path(name).expanduser()
    return os.path.abspath(path) if "best" in path.parts else os.path.realpath(path)
