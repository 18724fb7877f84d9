"""The weights that a run starts from, where they are another run's."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from agent_r1.config.keys import flatten
from agent_r1.config.load import as_override, load_config
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify
from agent_r1.files import atomic
from agent_r1.runs.folder import RunFolder, policy_folder, run_of
from agent_r1.runs.naming import run_directory

START_FOLDER = "start"
SHARED_WITH_THE_WARM_START = ("profile", "imports", "data.train_files", "data.val_files", "trainer.device")


def starting_policy(config: Config, home: RunFolder, train: Callable[[Config], Path], say: Notify) -> Path | None:
    """The folder of another run's policy, or this run's own copy of it once it has begun."""
    if config.trainer.resume_mode != "disable" and home.checkpoint_steps():
        return home.start()
    path = Path(config.actor_rollout_ref.model.path).expanduser()
    if config.trainer.warm_start and not config.imitates:
        return policy_folder(_warm_start(config, train, say))
    return policy_folder(path) if run_of(path) and not (path / "config.json").is_file() else None


def _warm_start(config: Config, train: Callable[[Config], Path], say: Notify) -> Path:
    if config.task_sources or not (config.data.demonstrator and config.recipe):
        raise ConfigError(
            "trainer.warm_start needs a recipe that has a data.demonstrator, and no task_sources. Set it to false."
        )
    settings = flatten(config.model_dump(mode="json"))
    shared = [key for key in settings if key.startswith("recipe.") and key != "recipe.name"]
    shared += [*SHARED_WITH_THE_WARM_START, "actor_rollout_ref.model.path"]
    overrides = [as_override(key, settings[key]) for key in shared]
    warm = load_config([f"recipe={config.recipe['name']}", "algorithm=sft", *overrides])
    warm._secrets, warm._from_environment = config._secrets, config._from_environment
    folder, steps = RunFolder(run_directory(warm)), warm.trainer.total_training_steps
    if steps and max(folder.checkpoint_steps(), default=0) >= steps:
        say(f"Starting from the warm start in {folder.path}.")
        return folder.path
    say("This run begins with a warm start, as run_sft.sh trains it. To go without, add trainer.warm_start=false.")
    return train(warm)


def own_copy(policy: Path, home: RunFolder, trust_remote_code: bool, notify: Notify) -> Path:
    """The other run may train on and delete that checkpoint, which this one needs as its reference and to resume."""
    if policy.parent == home.path / START_FOLDER:
        return policy
    with atomic(target := home.unused_subfolder(START_FOLDER)) as partial:
        if (policy / "adapter_config.json").is_file():
            from agent_r1.engine.export import export_policy

            export_policy(policy, partial, None, None, trust_remote_code, notify)
        else:
            shutil.copytree(policy, partial, copy_function=_link_or_copy)
    return target


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def with_model(config: Config, policy: Path | None) -> Config:
    """For loading only: the run keeps the name that it was given."""
    if policy is None:
        return config
    config = config.model_copy(deep=True)
    config.actor_rollout_ref.model.path = str(policy)
    return config
