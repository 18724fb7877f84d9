"""The YAML file of `--conf`."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent_r1.config import ajet
from agent_r1.config.keys import ALIASES, canonical, default_settings, in_full, is_section
from agent_r1.config.task_reader import respell
from agent_r1.config.variants import Flat, Variant, apply_variants, pop_variants
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import ConfigError

MAX_BYTES = 2**20
GROUP_KEYS = {"recipe": "recipe.name", "algorithm": "algorithm.name"}


@dataclass(frozen=True)
class ConfFile:
    source: str = ""
    settings: Flat = field(default_factory=dict)
    variants: list[Variant] = field(default_factory=list)

    def sets(self, key: str) -> bool:
        return any(ALIASES.get(typed, typed) == key for typed in self.settings)

    def settings_for(self, below: Flat, above: Flat, recipe_keys: set[str]) -> Flat:
        """The file's checked settings, with the variants that apply given the layers `below` and `above` it."""

        def checked(flat: Flat) -> Flat:
            return canonical(respell(flat, self.source), recipe_keys | {"recipe.name", *GROUP_KEYS}, self.source)

        settings = checked(self.settings)
        variants = [variant.converted(checked, checked) for variant in self.variants]
        return apply_variants(settings, variants, {**default_settings(), **below, **settings}, above)


def read_conf(path: Path) -> ConfFile:
    content = _read_mapping(path)
    variants = pop_variants(content, path)
    settings, ignored = ajet.translate(_flat(content, path), str(path))
    if ignored:
        logging.getLogger(__name__).warning("Ignored in %s, as AgentJet's own: %s.", path, ", ".join(ignored))
    variants = [variant.converted(_conditions, lambda block: _variant_settings(block, path)) for variant in variants]
    return ConfFile(str(path), settings, variants)


def _read_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give --conf a YAML file.")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES // 2**20} MiB. Give --conf a file of settings, not of data.")
    content = read_yaml(path)
    if not isinstance(content, dict) or not content:
        raise ConfigError(f"{path} holds no settings. Write lines such as `recipe: countdown`.")
    return content


def _conditions(flat: Flat) -> Flat:
    return {GROUP_KEYS.get(key, key): value for key, value in flat.items()}


def _variant_settings(block: dict[str, Any], path: Path) -> Flat:
    extra = _flat(block, path)
    if chosen := extra.keys() & {"profile", *GROUP_KEYS, *GROUP_KEYS.values()}:
        raise ConfigError(f"{path}: a variant cannot choose '{min(chosen)}'. Set it at the top of the file.")
    return extra


def _flat(tree: Mapping[str, Any], path: Path) -> Flat:
    known = [*default_settings(), *ALIASES, "recipe.name", "ajet.model"]
    flat: Flat = {}
    for typed, value in _leaves(tree):
        key = in_full(typed)
        # A section whose lines are all commented out reads as null.
        if value is None and any(name.startswith(f"{key}.") for name in known):
            continue
        if key in flat and flat[key] != value:
            raise ConfigError(f"{path} sets '{key}' twice, to {flat[key]!r} and {value!r}. Remove one.")
        flat[key] = value
    return flat


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if is_section(f"{prefix}{key}", value):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
