"""From Hydra overrides to a checked Config. Later layers win: profile, algorithm, recipe, the user's overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from agent_r1.config.keys import canonical, flatten, nest
from agent_r1.config.recipe import read_recipe
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, suggest

GROUPS_DIR = Path(__file__).parent


def load_config(overrides: Sequence[str] = ()) -> Config:
    """The configuration that these command-line overrides give, such as ["recipe=countdown", "trainer.seed=1"]."""
    given = flatten(dict(map(_parse, overrides)))
    recipe = read_recipe(_pop_name(given, "recipe"))
    groups = _compose_groups(
        profile=_pop_name(given, "profile") or _default_profile(), algorithm=_pop_name(given, "algorithm") or "grpo"
    )
    given = canonical(given, recipe.own_keys, "the overrides")
    if "trainer.total_epochs" in given:
        given.setdefault("trainer.total_training_steps", None)
    values = groups | recipe.settings_for(groups | given) | given
    values = _interpolate(values)
    recipe.check(values)
    try:
        config = Config.model_validate(nest(values))
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc']))}={problem['input']!r}: {problem['msg']}."
            for problem in error.errors()
        ]
        raise ConfigError("\n".join(problems)) from None
    # The user's imports add to the recipe's, whose flows would otherwise go missing.
    config.imports = list(dict.fromkeys([*recipe.settings.get("imports", []), *config.imports]))
    return config


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(config.model_dump(mode="json"))


def _parse(text: str) -> tuple[str, Any]:
    # The shell leaves ~ alone after a dotted key, and Hydra's grammar refuses it.
    text = re.sub(r"""(?<=[=\[,:'"])~(?=/)""", lambda _: str(Path.home()), text)
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise ConfigError(
            f"Cannot read the override {text!r}. Write key=value. A value with spaces, brackets or letters outside "
            """ASCII needs inner quotes: "key='my value'"."""
        ) from None
    if override.is_sweep_override():
        raise ConfigError(f"The override {text!r} holds several values. Write a list as key=[a,b].")
    return override.key_or_group, None if override.is_delete() else override.value()


def _pop_name(given: dict[str, Any], group: str) -> str | None:
    name = given.pop(group, None)
    return None if name is None else str(name)


def _default_profile() -> str:
    import torch

    return "gpu" if torch.cuda.is_available() else "cpu"


def _compose_groups(**choices: str) -> dict[str, Any]:
    for group, choice in choices.items():
        known = [path.stem for path in (GROUPS_DIR / group).glob("*.yaml")]
        if choice not in known:
            raise ConfigError(f"Unknown {group} '{choice}'. {suggest(choice, known)}")
    with initialize_config_dir(str(GROUPS_DIR), version_base="1.3"):
        composed: Any = OmegaConf.to_container(compose(overrides=[f"+{g}={choice}" for g, choice in choices.items()]))
    return flatten(composed)


def _interpolate(values: dict[str, Any]) -> dict[str, Any]:
    """Resolve ${...}, which may also point to a key that was left at its default."""
    try:
        tree = OmegaConf.create(nest(flatten(Config().model_dump(mode="json")) | values))
        resolved: Any = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return {key: value for key, value in flatten(resolved).items() if key in values}
