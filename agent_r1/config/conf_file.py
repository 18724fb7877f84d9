"""The YAML file of `--conf`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from agent_r1.config import ajet
from agent_r1.config.keys import ALIASES, canonical, flatten
from agent_r1.config.recipe import Flat, RecipeFile, read_yaml
from agent_r1.config.schema import Config
from agent_r1.config.task_reader import respell
from agent_r1.errors import ConfigError

MAX_BYTES = 2**20
MAX_NODES = 20_000
GROUP_KEYS = {"recipe": "recipe.name", "algorithm": "algorithm.name"}


@dataclass(frozen=True)
class ConfFile:
    source: str = ""
    settings: Flat = field(default_factory=dict)
    variants: list[tuple[Flat, Flat]] = field(default_factory=list)

    def settings_for(self, below: Flat, above: Flat, recipe_keys: set[str]) -> Flat:
        """The checked settings, with the variants that apply between these two layers."""

        def checked(flat: Flat) -> Flat:
            return canonical(respell(flat, self.source), recipe_keys | {"recipe.name", *GROUP_KEYS}, self.source)

        settings = checked(self.settings)
        variants = [(checked(conditions), checked(extra)) for conditions, extra in self.variants]
        defaults = flatten(Config().model_dump(mode="json"))
        return RecipeFile(settings, {}, variants).settings_for(defaults | below | settings | above)


def read_conf(path: Path) -> ConfFile:
    content = _read_mapping(path)
    variants = content.pop("variants", None) or []
    if not isinstance(variants, list) or not all(
        isinstance(v, dict) and isinstance(v.get("when"), dict) for v in variants
    ):
        raise ConfigError(
            f"{path}: `variants` must be a list of blocks, each with a line like `when: {{profile: cpu}}`."
        )
    settings, ignored = ajet.translate(_flat(content, path), str(path))
    if ignored:
        logging.getLogger(__name__).warning("Ignored in %s, as AgentJet's own: %s.", path, ", ".join(ignored))
    return ConfFile(str(path), settings, [_variant(variant, path) for variant in variants])


def _read_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give --conf a YAML file.")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES // 2**20} MiB. Give --conf a file of settings, not of data.")
    try:
        _check_expanded_size(path)
        content = read_yaml(path)
    except (OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as settings: {error}") from error
    if not isinstance(content, dict) or not content:
        raise ConfigError(f"{path} holds no settings. Write lines such as `recipe: countdown`.")
    return content


def _check_expanded_size(path: Path) -> None:
    """A few lines of aliases of aliases can stand for millions of values."""
    pending = []
    with suppress(OSError, UnicodeDecodeError, yaml.YAMLError):  # read_yaml names these.
        pending.append(yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader))
    for _ in range(MAX_NODES + 1):
        if not pending:
            return
        if isinstance(node := pending.pop(), yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        if len(pending) > MAX_NODES:
            break
    raise ConfigError(f"{path} holds over {MAX_NODES:,} values once its aliases are expanded. Write fewer.")


def _variant(block: dict[str, Any], path: Path) -> tuple[Flat, Flat]:
    conditions = {GROUP_KEYS.get(key, key): value for key, value in flatten(block.pop("when")).items()}
    extra = _flat(block, path)
    if chosen := extra.keys() & {"profile", *GROUP_KEYS, *GROUP_KEYS.values()}:
        raise ConfigError(f"{path}: a variant cannot choose '{min(chosen)}'. Set it at the top of the file.")
    return conditions, extra


def _flat(tree: Mapping[str, Any], path: Path) -> Flat:
    known = [*flatten(Config().model_dump()), *ALIASES, "recipe.name", "ajet.model"]
    flat: Flat = {}
    for key, value in _leaves(tree):
        # A section whose lines are all commented out reads as null.
        if value is None and any(name.startswith(f"{key}.") for name in known):
            continue
        if key in flat and flat[key] != value:
            raise ConfigError(f"{path} sets '{key}' twice, to {flat[key]!r} and {value!r}. Remove one.")
        flat[key] = value
    return flat


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
