"""Finding a recipe by name, and reading its base.yaml."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from agent_r1.config.fields import as_list
from agent_r1.config.keys import canonical, flatten
from agent_r1.config.variants import Flat, Variant, apply_variants, pop_variants
from agent_r1.config.yaml_files import read_yaml
from agent_r1.entry_points import installed_under
from agent_r1.errors import ConfigError, suggest
from agent_r1.recipe_path import BUILT_IN_RECIPES, recipe_folders

FLOW_ARGS = "actor_rollout_ref.rollout.agent.flow_args"
TASK_FILE_KEYS = ("data.train_files", "data.val_files")


@dataclass(frozen=True)
class RecipeFile:
    settings: Flat
    choices: dict[str, list[Any]]
    variants: list[Variant]
    resources: Sequence[str] = ()
    """The recipe's own settings that change no result, and so not the run folder's name either."""

    @property
    def own_keys(self) -> set[str]:
        return {key for key in self.settings if key.startswith("recipe.")}

    def settings_for(self, groups: Flat, given: Flat) -> Flat:
        """The settings with the variants that apply to this profile and algorithm, and to what the user gave."""
        return apply_variants(self.settings, self.variants, groups, given)

    def without_copies(self, stored: Flat, overridden: Flat) -> Flat:
        """The stored settings without the resolved copies of `${recipe.x}`, where recipe.x is now overridden."""
        copies = {
            key
            for own in self.own_keys & stored.keys() & overridden.keys()
            for key, value in self.settings.items()
            if value == f"${{{own}}}" and stored.get(key) == stored[own]
        }
        return {key: value for key, value in stored.items() if key not in copies}

    def with_own_types(self, values: Flat) -> Flat:
        """The values with quoted numbers and booleans converted to their defaults' types, as for every other key."""
        values = dict(values)
        for key in self.own_keys & values.keys():
            if isinstance(values[key], str) and isinstance(self.settings[key], int | float):
                with suppress(ValidationError):
                    values[key] = TypeAdapter(type(self.settings[key])).validate_python(values[key])
        return values

    def check(self, values: Mapping[str, Any]) -> None:
        for key in self.own_keys:
            value, default = values[key], self.settings[key]
            if key in self.choices and value not in self.choices[key]:
                raise ConfigError(f"{key} cannot be '{value}'. Choose from: {', '.join(map(str, self.choices[key]))}.")
            kinds = (int, float) if type(default) is float else (type(default),)
            if default is not None and type(value) not in kinds:
                raise ConfigError(f"{key} must be of type {type(default).__name__}, like {default!r}; got {value!r}.")


def installed_recipes() -> dict[str, Path]:
    """Each recipe's base.yaml. An entry point of the group `agent_r1.recipes` names a package that holds one."""
    return dict(reversed(_candidates()))


def _candidates() -> list[tuple[str, Path]]:
    """Every recipe's name and base.yaml. Installed ones come first, so that no local folder can hide them."""
    points = installed_under("agent_r1.recipes")
    packaged = [(point.name, folder / "base.yaml") for point in points for folder in _folders(point.value)]
    own = [each for folder in recipe_folders() if folder != BUILT_IN_RECIPES for each in _recipes_in(folder)]
    return [*_recipes_in(BUILT_IN_RECIPES), *packaged, *own]


def _recipes_in(folder: Path) -> list[tuple[str, Path]]:
    return [(path.parent.name, path) for path in folder.glob("[!.]*/base.yaml")]


def _folders(package: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ImportError:
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def read_recipe(name: str | None) -> RecipeFile:
    if name is None:
        return RecipeFile({}, {}, [])
    path = _locate(name)
    content = read_yaml(path)
    _check_shape(content, path)
    choices, variants = content.pop("choices", None) or {}, pop_variants(content, path)
    resources = content.pop("resources", None) or []
    settings = {"recipe.name": name, **flatten(content)}
    if "imports" in settings:
        settings["imports"] = as_list(settings["imports"])
    own_keys = {key for key in settings if key.startswith("recipe.")}
    if settings.get(FLOW_ARGS) == "${recipe}":
        del settings[FLOW_ARGS]
        settings |= {key.replace("recipe", FLOW_ARGS, 1): f"${{{key}}}" for key in sorted(own_keys - {"recipe.name"})}
    for key in [*choices, *resources]:
        if f"recipe.{str(key).removeprefix('recipe.')}" not in own_keys:
            raise ConfigError(f"{path}: '{key}' is not a setting under `recipe`. {suggest(str(key), own_keys)}")

    def checked(block: Flat) -> Flat:
        flat = canonical(flatten(block), own_keys, str(path))
        return flat | {key: _task_files(flat[key], path.parent) for key in TASK_FILE_KEYS if key in flat}

    return RecipeFile(
        checked(settings),
        choices,
        [variant.converted(checked, checked) for variant in variants],
        [key.removeprefix("recipe.") for key in resources],
    )


def _task_files(names: Any, folder: Path) -> list[Any]:
    """The task files, with each that is not in the current folder looked for in the recipe's."""
    beside = {name: folder / str(name) for name in as_list(names) if not Path(str(name)).exists()}
    return [str(beside[name]) if name in beside and beside[name].is_file() else name for name in as_list(names)]


def _locate(name: str) -> Path:
    paths = [path for candidate, path in _candidates() if candidate == name]
    if not paths:
        raise ConfigError(
            f"Unknown recipe '{name}'. {suggest(name, installed_recipes())} For your own, stand in the folder that "
            f"holds recipes/{name}/base.yaml, or set AGENT_R1_RECIPES to that recipes folder."
        )
    for other in paths[1:]:
        if other.resolve() != paths[0].resolve():
            _warn_once(f"{other.parent} is not used, as {paths[0].parent} has the same name. To use it, rename it.")
    return paths[0]


@cache
def _warn_once(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _check_shape(content: Any, path: Path) -> None:
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold settings, written as key: value.")
    choices = content.get("choices") or {}
    if not isinstance(choices, dict) or not all(isinstance(values, list) for values in choices.values()):
        raise ConfigError(f"{path}: `choices` must give a list for each key, like recipe.mode: [single, tool].")
    if not isinstance(content.get("resources") or [], list):
        raise ConfigError(f"{path}: `resources` must be a list, like [recipe.workers].")
