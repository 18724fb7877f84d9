"""Several sources of tasks in one run. Each has its own rows, flow, reward and weight, and shares all else."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from agent_r1.config.keys import ALIASES, flatten, in_full, nest
from agent_r1.config.recipe import Flat
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError

PREFIX = "task_sources."
MAX_SOURCES = 64
AGENT = "actor_rollout_ref.rollout.agent"
LENGTHS = ("max_prompt_length", "max_response_length")
TASKS = ("data.train_files", "data.val_files", "task_reader.*")
REWARD = ("custom_reward_function.*", f"{AGENT}.evaluator")
OWN_KEYS = (
    *("recipe", "recipe.*", "imports", *TASKS, *REWARD, f"{AGENT}.flow_args.*"),
    *(f"data.{key}" for key in (*LENGTHS, "raw_columns", "prepare_row", "default_rows", "demonstrator")),
    *(f"{AGENT}.{key}" for key in ("default_agent_flow", "agent_flow_config_path", "group_reward", "max_steps")),
    f"{AGENT}.policy_error*",
)
REPLACES = {
    "recipe.name": OWN_KEYS,
    "data.train_files": TASKS,
    "task_reader.type": TASKS,
    "custom_reward_function.path": REWARD,
    f"{AGENT}.evaluator": REWARD,
    f"{AGENT}.default_agent_flow": (f"{AGENT}.flow_args.*",),
}
"""By key, the run's settings that a task source does not inherit if it sets that key."""


def by_source(config: Config) -> dict[str, Config]:
    """The settings that each source is read and rolled out with. A run without sources has one, named ''."""
    if not config.task_sources:
        return {"": config}
    shared = _without(flatten(config.model_dump(exclude={"task_sources"})), OWN_KEYS)
    return {
        name: Config.model_validate(nest(shared | flatten(source.model_dump(exclude={"weight"}))))
        for name, source in config.task_sources.items()
    }


def key_in_source(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith(PREFIX) else key


def pop_sources(*layers: Flat) -> dict[str, Flat]:
    sources: dict[str, Flat] = {}
    for layer in layers:
        for key in [key for key in layer if key.startswith(PREFIX)]:
            name, _, typed = key.removeprefix(PREFIX).partition(".")
            own = "recipe.name" if typed == "recipe" else ALIASES.get(in_full(typed), in_full(typed))
            if not re.fullmatch(r"[\w-]+", name) or not typed:
                raise ConfigError(f"Cannot read '{key}'. Write {PREFIX}<name>.<key>, with a name such as easy_sums.")
            if own != "weight" and not _matches(own, OWN_KEYS):
                raise ConfigError(
                    f"'{key}': a source cannot set '{typed}'. It has a weight, tasks, a flow, a reward and limits on "
                    "lengths (see docs/data.md). Set all else for the whole run."
                )
            sources.setdefault(name, {})[own] = layer.pop(key)
    if len(sources) > MAX_SOURCES:
        raise ConfigError(f"A run can have {MAX_SOURCES} task sources, and this one has {len(sources)}. Join some.")
    return sources


def resolve_sources(
    config: Config, sources: dict[str, Flat], typed: Flat, resolve: Callable[[Flat], Config]
) -> dict[str, Any]:
    """Each source's settings in full. `typed` is what the user gave the run, and `config` learns of their secrets."""
    resolved = {}
    for name, own in sources.items():
        own = dict(own)
        weight = own.pop("weight", 1.0)
        settings = _without(typed, [each for key in REPLACES.keys() & own.keys() for each in REPLACES[key]]) | own
        try:
            source = resolve({"recipe": settings.pop("recipe.name", None), **settings})
        except ConfigError as error:
            raise ConfigError(f"In the task source '{name}': {error}") from error
        kept = {key: value for key, value in flatten(source.model_dump(mode="json")).items() if _matches(key, OWN_KEYS)}
        resolved[name] = nest(kept | {"weight": weight})
        config._secrets |= source._secrets
        given_by = source._from_environment
        config._from_environment |= {f"{PREFIX}{name}.{key}": given_by[key] for key in given_by.keys() & kept.keys()}
    return resolved


def fit_to_sources(config: Config) -> None:
    """Set the run's length limits to the largest of any source, and refuse training files that none reads."""
    sources = by_source(config).values()
    if config.data.train_files and all(source.data.train_files != config.data.train_files for source in sources):
        raise ConfigError("data.train_files would not be read, as each task source has its own. Make it a source too.")
    for key in LENGTHS:
        setattr(config.data, key, max(getattr(source.data, key) for source in sources))


def _matches(key: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _without(settings: Mapping[str, Any], patterns: tuple[str, ...] | list[str]) -> Flat:
    return {key: value for key, value in settings.items() if not _matches(key, patterns)}
