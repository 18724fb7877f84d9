"""From Hydra overrides to a checked Config. Later layers win: profile, algorithm, recipe, --conf, the overrides."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from agent_r1.config import verl
from agent_r1.config.conf_file import ConfFile, read_conf
from agent_r1.config.fields import as_list
from agent_r1.config.gpus import why_torch_sees_no_gpu
from agent_r1.config.keys import canonical, default_settings, flatten, in_full, is_users, nest
from agent_r1.config.recipe import read_recipe
from agent_r1.config.schema import Config
from agent_r1.config.secrets import lost_secrets, secrets_in, without_secrets
from agent_r1.config.task_reader import respell
from agent_r1.config.task_sources import fit_to_sources, pop_sources, resolve_sources
from agent_r1.config.user_values import PLACEHOLDER, is_plain, leaves, storable
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import ConfigError, suggest

MAX_RUNS = 1000
"""The most runs in one sweep."""
GROUPS_DIR = Path(__file__).parent
AGENT = "actor_rollout_ref.rollout.agent"
KEPT_FROM_RECIPES = ("loss_agg_mode", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c")
"""Where an algorithm sets one of these, no recipe changes it."""
DTYPE = "actor_rollout_ref.model.dtype"
TEMPERATURE = "actor_rollout_ref.rollout.temperature"
DEFINE_THE_ALGORITHM = ("algorithm.name", "algorithm.adv_estimator", "actor_rollout_ref.actor.policy_loss.loss_mode")


def load_config(overrides: Sequence[str] | Mapping[str, Any] = (), conf: str | Path | None = None) -> Config:
    """The configuration that these command-line overrides give, such as ["recipe=countdown", "trainer.seed=1"].

    They may also be a dict, nested or dotted. `conf` is a YAML file of settings, over which the overrides win.
    """
    return resolve_config(overrides, conf)


def resolve_config(
    overrides: Sequence[str] | Mapping[str, Any],
    conf: str | Path | None,
    default_profile: Callable[[], str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    auto_dtype: Callable[[str], str] | None = None,
) -> Config:
    """`load_config` with a command's own `defaults`, which win over the recipe but not over the user.

    `default_profile` and `auto_dtype` answer in place of torch.
    """
    given = read_overrides(overrides)
    file = ConfFile() if conf is None else read_conf(Path(conf).expanduser())
    file.settings.update({key: value for key, value in (defaults or {}).items() if not file.sets(key)})
    _choose_groups(given, file.settings)
    sources = pop_sources(file.settings, given)
    recipe = read_recipe(_pop_name(given, "recipe"))
    algorithm = _pop_name(given, "algorithm")
    is_named = algorithm or "algorithm.name" in recipe.settings | file.settings | given
    implied = None if is_named else verl.implied_algorithm(file.settings | given)
    # An estimator without a critic differs from GRPO's settings only where the command says so.
    algorithm = algorithm or (implied if implied in ("ppo", "steppo") else "grpo")
    profile = _pop_name(given, "profile")
    # Before the default profile, which takes seconds to import torch.
    given = canonical(respell(given, "the overrides"), recipe.own_keys, "the overrides")
    choices = {"profile": profile or (default_profile or _default_profile)(), "algorithm": algorithm}
    groups = _compose_groups(**choices)
    from_file = file.settings_for(groups | recipe.settings, given, recipe.own_keys)
    from_file = recipe.without_copies(from_file, given)
    for layer in (from_file, given):
        if "trainer.total_epochs" in layer:
            layer.setdefault("trainer.total_training_steps", None)
    chosen = verl.with_recipe_files(recipe.with_own_types(from_file | given), recipe.settings.get("recipe.name"))
    _refuse_lost_values({key: value for key, value in from_file.items() if key not in given}, file.source)
    defining = {key: value for key, value in groups.items() if key.endswith(KEPT_FROM_RECIPES)}
    typed = _with_reader_defaults(groups | recipe.settings_for(groups, chosen) | defining | chosen)
    values = _interpolate(typed)
    recipe.check(values)
    if str(values.get("trainer.max_staleness", 0)) != "0":
        values.setdefault("algorithm.rollout_correction.rollout_is", "token")
    if dtype_is_auto := values.get(DTYPE) == "auto":
        values[DTYPE] = (auto_dtype or _fastest_dtype)(values["trainer.device"])
    if values.get("algorithm.adv_estimator") == "imitation":
        # Log-probs are taken at this temperature. The model would learn to undo any other, for later runs too.
        if chosen.get(TEMPERATURE, 1) != 1:
            logging.getLogger(__name__).warning("algorithm=sft samples nothing, so it ignores %s.", TEMPERATURE)
        values[TEMPERATURE] = 1.0
    elif values.get("actor_rollout_ref.rollout.dtype"):
        # Such a sampler is another policy than the one that is trained.
        values.setdefault("algorithm.rollout_correction.rollout_is", "token")
    config = _validate(values, dict.fromkeys(from_file.keys() - given.keys(), f" (in {file.source})"))
    config.actor_rollout_ref.model._dtype_is_auto = dtype_is_auto
    config._secrets = secrets_in(typed, {key: storable(value) for key, value in values.items()})
    config._from_environment = {
        key: text
        for key, text in typed.items()
        if "${" in str(text) and secrets_in({key: text}, {key: values.get(key)})
    }
    if implied:
        config.algorithm.name, config.algorithm._name_is_implied = implied, True
    config.task_reader.check(config.data.train_files)
    # Each layer's imports add to those below, whose flows would otherwise go missing.
    below = [*recipe.settings.get("imports", []), *(as_list(from_file.get("imports")) if "imports" in given else [])]
    config.imports = list(dict.fromkeys([*below, *config.imports]))
    if sources:
        _add_sources(config, sources, choices | {"recipe.name": config.recipe.get("name")} | chosen, auto_dtype)
    return config


def read_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The overrides as flat settings under their full names."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse, overrides)
    flat = {in_full(key): value for pair in pairs for key, value in flatten(dict([pair])).items()}
    return {
        key: value if is_users(key) and not key.startswith("recipe.") else _plain(value) for key, value in flat.items()
    }


def _add_sources(
    config: Config, sources: dict[str, dict[str, Any]], typed: dict[str, Any], auto_dtype: Callable[[str], str] | None
) -> None:
    for name, own in sources.items():
        _refuse_lost_values({f"task_sources.{name}.{key}": value for key, value in own.items()}, "The file")
        if objects := [key for key, value in (typed | own).items() if not is_plain(value)]:
            raise ConfigError(
                f"{objects[0]} holds a Python object, which task_sources cannot pass on. Give plain values."
            )
    resolved = resolve_sources(config, sources, typed, lambda own: resolve_config(own, None, auto_dtype=auto_dtype))
    config.task_sources = _validate({"task_sources": resolved}, {}).task_sources
    fit_to_sources(config)


def _refuse_lost_values(settings: dict[str, Any], source: str) -> None:
    if lost := [key for key, value in settings.items() if PLACEHOLDER.search(str(value))]:
        raise ConfigError(
            f"{source} does not hold the Python object in {', '.join(lost)}. Give it again, or call train() with the "
            'same settings and "trainer.val_only": True.'
        )
    if lost := lost_secrets(settings):
        raise ConfigError(
            f"{source} does not hold the secret in {', '.join(lost)}. Give it again, as in "
            f"'{lost[0]}=${{oc.env:NAME}}', which a run remembers."
        )


def _choose_groups(given: dict[str, Any], from_file: dict[str, Any]) -> None:
    """Move the file's recipe, profile and algorithm to `given`, unless that has its own."""
    if "algorithm" in given:
        for key in DEFINE_THE_ALGORITHM:
            from_file.pop(key, None)
    if from_file.get("algorithm.name") in group_names("algorithm"):
        from_file.setdefault("algorithm", from_file["algorithm.name"])
    if "recipe.name" in from_file:
        from_file.setdefault("recipe", from_file.pop("recipe.name"))
    for group in ("recipe", "profile", "algorithm"):
        given.setdefault(group, from_file.pop(group, None))


def _with_reader_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """The settings with an env_service reader's defaults: agent_env_loop runs its tasks unless a flow is named."""
    if values.get("task_reader.type") != "env_service":
        return values
    flow = values.get(f"{AGENT}.default_agent_flow", "agent_env_loop")
    arguments = {f"{AGENT}.flow_args.env_type": "env_service"} if flow == "agent_env_loop" else {}
    return {f"{AGENT}.default_agent_flow": flow} | arguments | values


def _validate(values: dict[str, Any], origins: dict[str, str]) -> Config:
    try:
        return Config.model_validate(nest(values))
    except ValidationError as error:
        problems = [(".".join(map(str, problem["loc"])), problem) for problem in error.errors()]
        shown = without_secrets({key: problem["input"] for key, problem in problems})
        lines = [f"{key}={shown[key]!r}{origins.get(key, '')}: {problem['msg']}." for key, problem in problems]
        raise ConfigError("\n".join(lines)) from None


def live_settings(config: Config) -> dict[str, Any]:
    """The flat settings, with the user's Python objects themselves and no placeholders."""
    return flatten(_as_tree(config))


def flat_settings(config: Config) -> dict[str, Any]:
    """The settings by their dotted keys, with a placeholder for each Python object."""
    own = {key: storable(value) for key, value in live_settings(config).items() if is_users(key)}
    return {key: value for key, value in flatten(config.model_dump(mode="json")).items() if not is_users(key)} | own


def _as_tree(value: Any) -> Any:
    """The config as nested dicts. Unlike model_dump, it leaves the user's values as they are."""
    if (
        isinstance(value, BaseModel)
        or type(value) is dict
        and any(isinstance(each, BaseModel) for each in value.values())
    ):
        return {name: _as_tree(each) for name, each in dict(value).items()}
    return value


def as_stored(config: Config) -> dict[str, Any]:
    """The flat settings, with each secret as the ${...} that gave it, or else masked."""
    return without_secrets(flat_settings(config) | config._from_environment, config._secrets)


def to_yaml(config: Config) -> str:
    stored = as_stored(config)

    def written(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        keys = {name: f"{prefix}{name}" for name in section}
        return {name: stored[key] if key in stored else written(section[name], f"{key}.") for name, key in keys.items()}

    return OmegaConf.to_yaml(written(config.model_dump(mode="json"), ""))


def quoted(text: str) -> str:
    """The value of an override that means exactly this text, such as a path with spaces."""
    if re.fullmatch(r"/[\w/.-]*", text, re.ASCII):
        return text
    return QuotedString(text.replace("${", "\\${"), Quote.double).with_quotes()


def as_override(key: str, value: Any) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(spelled, value))}]"
        return quoted(value) if isinstance(value, str) else json.dumps(value)

    return f"{key}={spelled(value)}"


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value.item() if hasattr(value, "item") else value


def choices_in(text: str) -> list[str]:
    """An override for each value of a sweep such as `key=1,2` or `key=range(3)`."""
    override = _read_override(text)
    if not override.is_sweep_override():
        return [text]
    if not override.is_discrete_sweep():
        raise ConfigError(f"List the values of {text!r}, as in key=1,2.")
    return [f"{override.key_or_group}={value}" for value in islice(override.sweep_string_iterator(), MAX_RUNS + 1)]


def _parse(text: str) -> tuple[str, Any]:
    override = _read_override(text)
    if override.is_sweep_override():
        raise ConfigError(
            f"The override {text!r} holds several values. Write a list as key=[a,b], or add -m for a run with each."
        )
    return override.key_or_group, None if override.is_delete() else override.value()


def _read_override(text: str) -> Override:
    # The shell leaves ~ alone after a dotted key, and Hydra's grammar refuses it.
    text = re.sub(r"""(?<=[=\[,:'"])~(?=/)""", lambda _: str(Path.home()), text)
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise ConfigError(
            f"Cannot read the override {text!r}. Write key=value. A value with spaces, brackets or letters outside "
            """ASCII needs inner quotes: "key='my value'"."""
        ) from None


def _pop_name(given: dict[str, Any], group: str) -> str | None:
    name = given.pop(group, None)
    return None if name is None else str(name)


def _default_profile() -> str:
    import torch

    if torch.cuda.is_available():
        return "gpu"
    if reason := why_torch_sees_no_gpu():
        logging.getLogger(__name__).warning("Taking profile=cpu. %s", reason)
    return "cpu"


def _fastest_dtype(device: str) -> str:
    """The dtype for `dtype=auto`: bfloat16, except on a CPU without its instructions, where it is many times slower."""
    import torch

    return "bfloat16" if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else "float32"


def group_names(group: str) -> list[str]:
    return [path.stem for path in (GROUPS_DIR / group).glob("*.yaml")]


def _compose_groups(**choices: str) -> dict[str, Any]:
    for group, choice in choices.items():
        known = group_names(group)
        if choice not in known:
            raise ConfigError(f"Unknown {group} '{choice}'. {suggest(choice, known)}")
    # Not through Hydra's compose, whose one global state may be the calling program's.
    layers = (flatten(read_yaml(GROUPS_DIR / group / f"{choice}.yaml")) for group, choice in choices.items())
    return {key: value for layer in layers for key, value in layer.items()}


def _interpolate(values: dict[str, Any]) -> dict[str, Any]:
    """Resolve ${...}, which may also point to a key that was left at its default."""
    if not any("${" in leaf for leaf in leaves(values) if isinstance(leaf, str)):
        return values
    objects = {key: value for key, value in values.items() if is_users(key) and not is_plain(value)}
    values = {key: value for key, value in values.items() if key not in objects}
    try:
        tree = OmegaConf.create(nest({**default_settings(), **values}))
        resolved: Any = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return {key: value for key, value in flatten(resolved).items() if key in values} | objects
