"""The models that a run starts from or learns from. It keeps its own copy of each that another run could delete."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from agent_r1.config.keys import flatten
from agent_r1.config.load import as_override, load_config
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify
from agent_r1.files import atomic
from agent_r1.runs.folder import START, RunFolder, policy_folder, run_of
from agent_r1.runs.seen_tasks import trained_keys, write_trained
from agent_r1.runs.weights import ADAPTER, CRITIC, POLICY, TEACHER, named_models

SHARED_WITH_THE_WARM_START = ("profile", "imports", "data.train_files", "data.val_files", "trainer.device", POLICY)


def locate_models(config: Config, resumed: RunFolder | None, warm_start: Path | None) -> dict[str, str]:
    """The current path of each model, by its setting. A run's folder stands for its newest checkpoint."""
    models = named_models(config) | ({POLICY: str(warm_start)} if warm_start else {})
    for key, name in models.items():
        if copy := resumed and resumed.copy_of(key):
            models[key] = str(copy)
        elif run_of(path := Path(name).expanduser()):
            models[key] = str(policy_folder(path).resolve())
    return models


def with_own_copies(models: Mapping[str, str], home: RunFolder, config: Config, notify: Notify) -> dict[str, str]:
    """The model paths, with those in another run replaced by copies in this one, as that run may prune them."""
    trusted = config.actor_rollout_ref.model.trust_remote_code
    return {
        key: str(_own_copy(Path(name), home, key != ADAPTER, trusted, notify)) if run_of(Path(name)) else name
        for key, name in models.items()
    }


def _own_copy(policy: Path, home: RunFolder, as_whole_model: bool, trusted: bool, notify: Notify) -> Path:
    if policy.parent == home.path / START:
        return policy
    with atomic(target := home.unused_subfolder(START)) as partial:
        if as_whole_model and (policy / "adapter_config.json").is_file():
            write_whole_model(policy, partial, None, trusted, notify)
        else:
            shutil.copytree(policy, partial, copy_function=_link_or_copy)
            if (keys := trained_keys(policy)) is not None:
                write_trained(partial, keys)
    return target


def write_whole_model(policy: Path, output: Path, dtype: str | None, trusted: bool, notify: Notify) -> float:
    """Export a policy with any adapter merged in, and its list of trained tasks. Returns the export's log-prob gap."""
    from agent_r1.engine.export import export_policy

    gap = export_policy(policy, output, starting_model(policy), dtype, trusted, notify)
    if (keys := trained_keys(policy)) is not None:
        write_trained(output, keys)
    return gap


def starting_model(policy: Path) -> str | None:
    """The model that a policy was trained from, where its run knows that better than the policy does."""
    run = run_of(policy)
    # An adapter names its base in full, which is right unless that is a copy inside a run that has since moved.
    if copy := run and run.copy_of(POLICY):
        return str(copy)
    return None if run is None or (policy / "adapter_config.json").is_file() else run.settings()[POLICY]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def with_models(config: Config, models: Mapping[str, str]) -> Config:
    """A copy of the config with the resolved model paths, for loading. The run's own keeps the names as given."""
    config = config.model_copy(deep=True)
    model = config.actor_rollout_ref.model
    model.path, model.lora_adapter_path = models[POLICY], models.get(ADAPTER)
    config.critic.model.path, config.teacher.model.path = models.get(CRITIC), models.get(TEACHER)
    return config


def warm_start_config(config: Config) -> Config:
    if config.task_sources or not (config.data.demonstrator and config.recipe):
        raise ConfigError(
            "trainer.warm_start needs a recipe that has a data.demonstrator, and no task_sources. Set it to false."
        )
    settings = flatten(config.model_dump(mode="json"))
    shared = [key for key in settings if key.startswith("recipe.") and key != "recipe.name"]
    overrides = [as_override(key, settings[key]) for key in [*shared, *SHARED_WITH_THE_WARM_START]]
    warm = load_config([f"recipe={config.recipe['name']}", "algorithm=sft", *overrides])
    warm.task_reader = config.task_reader
    warm._secrets, warm._from_environment = config._secrets, config._from_environment
    return warm
