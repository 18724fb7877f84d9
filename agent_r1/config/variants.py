"""Variants: the blocks of a recipe's base.yaml or a --conf file that apply under a condition."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_r1.config.keys import flatten
from agent_r1.errors import ConfigError

Flat = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    when: Flat
    unless_given: Sequence[str]
    """The keys that turn the block off, if a layer above this file gives one of them a value."""
    settings: Flat
    variants: Sequence["Variant"]

    def converted(self, conditions: Callable[[Flat], Flat], settings: Callable[[Flat], Flat]) -> "Variant":
        """A copy with one function applied to the conditions and one to the settings, at every depth."""
        return Variant(
            conditions(self.when),
            list(conditions(dict.fromkeys(self.unless_given))),
            settings(self.settings),
            [variant.converted(conditions, settings) for variant in self.variants],
        )

    def applies(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
        return all(given.get(key) is None for key in self.unless_given) and all(
            values.get(key) in (wanted if isinstance(wanted, list) else [wanted]) for key, wanted in self.when.items()
        )


def apply_variants(settings: Flat, variants: Sequence[Variant], fixed: Flat, given: Flat) -> Flat:
    """The settings after each variant that applies, from top to bottom.

    A condition sees the user's `given` values, else the `fixed` ones, else what the blocks before it have set.
    """
    for variant in variants:
        if variant.applies(settings | fixed | given, given):
            settings = apply_variants(settings | variant.settings, variant.variants, fixed, given)
    return settings


def pop_variants(content: dict[str, Any], path: Path) -> list[Variant]:
    blocks = content.pop("variants", None) or []
    if not isinstance(blocks, list) or not all(map(_has_condition, blocks)):
        raise ConfigError(f"{path}: `variants` must be a list of blocks that begin like `- when: {{profile: cpu}}`.")
    return [_read_variant(block, path) for block in blocks]


def _has_condition(block: Any) -> bool:
    return isinstance(block, dict) and (isinstance(block["when"], dict) if "when" in block else "unless_given" in block)


def _read_variant(block: dict[str, Any], path: Path) -> Variant:
    when, unless_given = block.pop("when", {}), block.pop("unless_given", [])
    if not isinstance(unless_given, list) or not all(isinstance(key, str) for key in unless_given):
        raise ConfigError(f"{path}: `unless_given` must be a list of keys, like [actor.kl_loss_coef].")
    nested = pop_variants(block, path)
    return Variant(flatten(when), unless_given, block, nested)
