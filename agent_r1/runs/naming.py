"""Choosing a run's folder: the one whose manifest has its settings, or else a new one."""

import glob
import re
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from agent_r1.config.effects import effect_of, effective_settings, with_defaults
from agent_r1.config.fields import Effect
from agent_r1.config.schema import Config
from agent_r1.data.digests import digest
from agent_r1.errors import AgentR1Error
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.manifest import Manifest, shown


def run_directory(config: Config) -> Path:
    if config.trainer.default_local_dir:
        return Path(config.trainer.default_local_dir).expanduser().resolve()
    if same := [folder for folder, differences in similar_runs(config).items() if not differences]:
        return same[0]
    defaults = with_defaults({})
    own = {key: value for key, value in _learning(config).items() if defaults.get(key, ...) != value}
    parent, task, model = _parts(config)
    backend = config.backend if config.backend != "local" else ""
    name = "-".join(filter(None, [task, _safe(config.algorithm.name), model, backend, digest(own)[:8]]))
    # One that has this name has since gone on under other settings.
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(path for each in names if _manifest(path := parent / each) is None)


def similar_runs(config: Config) -> dict[Path, list[str]]:
    """The default folders with this recipe and model, each with the settings in which it learns otherwise.

    They are compared by their manifests and not by name, so that a release with more settings still finds them.
    """
    (parent, task, model), settings = _parts(config), effective_settings(config)
    found = {}
    for folder in sorted(parent.glob(f"{glob.escape(task)}*{glob.escape(model)}-*")):
        if manifest := _manifest(folder):
            others = manifest.other_settings(config, settings).items()
            found[folder] = [f"{key}={shown(was)}" for key, (was, _) in others if effect_of(key) != Effect.VALIDATION]
    return found


def _learning(config: Config) -> dict[str, Any]:
    return {key: value for key, value in effective_settings(config).items() if effect_of(key) != Effect.VALIDATION}


def _parts(config: Config) -> tuple[Path, str, str]:
    parent = Path("runs", *map(_safe, filter(None, [config.trainer.project_name, config.trainer.experiment_name])))
    task = "-".join(str(part) for part in (config.recipe.get("name"), config.recipe.get("mode")) if part)
    return parent.resolve(), _safe(task), re.sub(r"[^\w.-]", "_", Path(config.actor_rollout_ref.model.path).name)


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", name)


def _manifest(folder: Path) -> Manifest | None:
    settings = folder / "config.yaml"
    return _read(folder, settings.stat().st_ino, settings.stat().st_mtime_ns) if settings.is_file() else None


@lru_cache(maxsize=4096)
def _read(folder: Path, *stamp: int) -> Manifest | None:
    """A folder's manifest, cached since a sweep asks often. A damaged one is None, so it does not stop this run."""
    try:
        return RunFolder(folder).manifest()
    except AgentR1Error:
        return None
