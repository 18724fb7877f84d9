"""The run folder. docs/limits.md gives its format."""

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from agent_r1 import files
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.backends.tinker.pointer import POINTER_FILE, how_to_download, read_pointer
from agent_r1.config.keys import flatten
from agent_r1.config.load import to_yaml
from agent_r1.config.schema import Config, TrainerConfig
from agent_r1.config.yaml_files import read_yaml
from agent_r1.data.identity import task_key
from agent_r1.data.migrations import manifest_of_version_1
from agent_r1.episodes.mistakes import LAST_REPLY
from agent_r1.errors import Notify, RunError
from agent_r1.runs.damage import damaged_file, sizes_in
from agent_r1.runs.manifest import MANIFEST_FILE, TOOL_FORMAT, Manifest, measured_since
from agent_r1.trajectory import Episode

FORMAT_VERSION = 2
TRACKERS = "trackers"
BEST = "best"
PROGRESS_FILE = "progress.json"
START = "start"
STATUS_FILE = "status.json"
SCALES_FILE = "reward_scales.jsonl"
DAMAGED = "damaged"
LOGS = ("metrics.jsonl", "errors.jsonl")
DESCRIPTIONS = ("data.json", STATUS_FILE, "config.yaml", MANIFEST_FILE)
CONTENTS = (BEST, "checkpoints", "rollouts", "images", *LOGS, "report.json", SCALES_FILE, TRACKERS, *DESCRIPTIONS)
WITHOUT_ACCURACY = "val-aux/*/reward/mean@*"
AFTER_FULL_DISK = "Earlier checkpoints are intact. Free some space, and run the same command again to resume."
START_OVER = "To start over, add trainer.resume_mode=disable or choose another trainer.default_local_dir."


@dataclass(frozen=True)
class Progress:
    """Where the order of tasks stood at a checkpoint."""

    epoch: int
    taken: int
    pending: list[str] = field(default_factory=list)
    """The ids of tasks that were taken and not yet trained on."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes in bytes of the checkpoint's other files."""
    format_version: int = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other runs. The system holds the lock, so not even kill -9 leaves a stale one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise RunError(
                f"Another run is using {self.path}. Stop it, or choose another trainer.default_local_dir."
            ) from None
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error}. Choose another trainer.default_local_dir."
            ) from error
        with lock:
            try:
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise RunError(f"The disk that holds {self.path} is full. {AFTER_FULL_DISK}") from error

    def manifest(self) -> Manifest | None:
        """The run's manifest, or None where no run has begun. A folder that is not ours to write is an error."""
        description = self._read_description()
        if not (self.path / "config.yaml").is_file():
            return None
        stored = Manifest.read(self.path)
        is_version_1 = stored is None and description["format_version"] == 1
        return Manifest(**manifest_of_version_1(self.path)) if is_version_1 else stored

    def require_own_format(self) -> None:
        self._read_description()

    def _read_description(self) -> dict[str, Any]:
        if not (self.path / "run.json").exists():
            if foreign := [name for name in CONTENTS if (self.path / name).exists()]:
                raise RunError(
                    f"{self.path} holds {foreign[0]} but is not a run folder (it has no run.json). "
                    "Choose another trainer.default_local_dir."
                )
            return {}
        try:
            description = json.loads((self.path / "run.json").read_bytes())
        except ValueError:
            raise RunError(f"{self.path / 'run.json'} is damaged. Restore it from a copy.") from None
        if description["format_version"] > FORMAT_VERSION:
            raise RunError(f"{self.path} was written by a newer agent_r1. Upgrade to open it.")
        return description

    def settings(self) -> dict[str, Any]:
        return flatten(read_yaml(self.path / "config.yaml"))

    def passed_on(self, config: Config) -> Config:
        """The config with this run's Hermes tool format, if the run has that and the user has set no `tool_format`."""
        manifest = self.manifest()
        if "tool_format" in config.actor_rollout_ref.model.model_fields_set or manifest is None:
            return config
        config = config.model_copy(deep=True)
        if manifest.settings[TOOL_FORMAT] == "hermes":
            config.actor_rollout_ref.model.tool_format = "hermes"
            config.actor_rollout_ref.model._inherits_tool_format = True
        return config

    def set_damage_aside(self, warn: Notify) -> None:
        """Before a resume, move damaged checkpoints to damaged/<n>, with their rollouts and copies of the logs."""
        aside, moved = self.unused_subfolder(DAMAGED), False
        for step in reversed(self.checkpoint_steps()):
            if (file := self._damaged_file(step)) is None:
                break
            if len(self.checkpoint_steps()) == 1:
                raise RunError(f"{file} is missing or damaged, and no checkpoint is older. Restore it. {START_OVER}")
            warn(f"{file} is missing or damaged. The checkpoint is now in {aside}, and the one before it is used.")
            aside.mkdir(parents=True, exist_ok=True)
            moved = self.checkpoint(step).rename(aside / f"step_{step}").exists()
        for rollouts in self.rollouts_after(self.checkpoint_steps()[-1]) if moved else []:
            rollouts.rename(aside / rollouts.name)
        for name in LOGS:
            numbers = [number for number, line in enumerate(self._lines(name), 1) if line is None]
            for number in numbers[:3]:
                warn(f"Line {number} of {self.path / name} is damaged, and is left out. The file is kept in {aside}.")
            if (numbers or moved) and (self.path / name).exists():
                aside.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.path / name, aside)

    def _damaged_file(self, step: int) -> Path | None:
        try:
            progress = self.progress(step)
        except ValueError:
            return self.checkpoint(step) / PROGRESS_FILE
        return damaged_file(self.checkpoint(step), progress.sizes if progress else {})

    def rollouts_after(self, step: int) -> list[Path]:
        numbered = {path: path.stem.rpartition("_")[2] for path in self.path.glob("rollouts/*_*.parquet")}
        return [path for path, number in numbered.items() if number.isdigit() and int(number) > step]

    def holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in CONTENTS if name not in DESCRIPTIONS)

    def archive(self) -> Path:
        """Move an earlier run out of the way, into previous/<n>."""
        target = self.unused_subfolder("previous")
        files.write_text(target / "run.json", (self.path / "run.json").read_text(encoding="utf-8"))
        for name in CONTENTS:
            if (self.path / name).exists():
                (self.path / name).rename(target / name)
        return target

    def unused_subfolder(self, parent: str) -> Path:
        return next(path for number in count(1) if not (path := self.path / parent / str(number)).exists())

    def copy_of(self, key: str) -> Path | None:
        """The run's own copy of the model that this setting names, if that came from another run."""
        if not (name := (manifest := self.manifest()) and manifest.copies.get(key)):
            return None
        # Starting over leaves the copies where they are.
        return self.path / name if self.path.parent.name != "previous" else self.path.parents[1] / name

    def describe(self, config: Config, manifest: Manifest) -> None:
        """Write run.json, the manifest and config.yaml, in an order that leaves a readable folder after any crash."""
        if not (self.path / "run.json").exists():
            self._write_version()
        manifest.write(self.path)
        files.write_text(self.path / "config.yaml", to_yaml(config))
        if self._read_description()["format_version"] < FORMAT_VERSION:
            self._write_version()

    def _write_version(self) -> None:
        files.write_text(self.path / "run.json", json.dumps({"format_version": FORMAT_VERSION}))

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, which is about to be run again, and what a crash left half done."""
        for folder in (self.path / "checkpoints", self.path / "rollouts"):
            files.remove_leftovers(folder)
        for path in self.rollouts_after(step):
            path.unlink()
        for name in LOGS:
            if (self.path / name).exists():
                self._rewrite(name, [line for line in self._read(name) if line["step"] <= step])

    def metrics(self) -> list[dict[str, Any]]:
        return self._read("metrics.jsonl")

    def ends_in_validation(self, step: int) -> bool:
        return any(line["step"] == step and "timing_s/validation" in line for line in self.metrics())

    def amend_metrics(self, step: int, more: dict[str, float]) -> None:
        self._rewrite("metrics.jsonl", [line | more if line["step"] == step else line for line in self.metrics()])

    def append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_to_jsonl(lines))

    def record_failures(self, step: int, episodes: list[Episode], validating: bool) -> list[Episode]:
        """Append the failed episodes to errors.jsonl, and return them."""
        if failed := [episode for episode in episodes if episode.error]:
            lines = [
                {"step": step, "episode_id": each.id, "error": each.error, "traceback": each.traceback}
                | {"task_id": each.task.id, "task_key": task_key(each.task), "source": each.task.source_name}
                | {"validation": validating, "reply": each.artifacts.get(LAST_REPLY)}
                for each in failed
            ]
            self.append("errors.jsonl", lines)
        return failed

    def _read(self, name: str) -> list[dict[str, Any]]:
        return [line for line in self._lines(name) if line is not None]

    def _lines(self, name: str) -> list[dict[str, Any] | None]:
        """The parsed lines of a log, with None for each damaged one."""
        content = (self.path / name).read_bytes() if (self.path / name).exists() else b""
        # What follows the last newline is a line that a crash cut short.
        return [_from_line(line) for line in content.split(b"\n")[:-1]]

    def _rewrite(self, name: str, lines: list[dict[str, Any]]) -> None:
        files.write_text(self.path / name, _to_jsonl(lines))

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.path.glob("checkpoints/step_*"))
        return sorted(int(name[1]) for name in names if name)

    def save_checkpoint(
        self, step: int, write: Callable[[Path], None], progress: Progress, keeping: TrainerConfig
    ) -> None:
        try:
            with files.atomic(self.checkpoint(step)) as partial:
                partial.mkdir()
                write(partial)
                progress = replace(progress, sizes=sizes_in(partial))
                (partial / PROGRESS_FILE).write_text(json.dumps(asdict(progress)), encoding="utf-8")
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Cannot write the checkpoint of step {step} in {self.path}: {error}. {AFTER_FULL_DISK}"
            ) from error
        self.prune(keeping)

    def progress(self, step: int) -> Progress | None:
        file = self.checkpoint(step) / PROGRESS_FILE
        return Progress(**json.loads(file.read_bytes())) if file.is_file() else None

    def best_step(self, pattern: str | None, also: int | None = None) -> int | None:
        """The best of the comparably measured checkpoints, by the mean of the matching metrics. Of equals, the last."""
        steps, since = {*self.checkpoint_steps(), also}, measured_since(self.path)
        lines = [line for line in self.metrics() if line["step"] in steps] if pattern else []
        for own in ([line for line in lines if line["step"] >= since], lines):
            for each in (str(pattern), *([WITHOUT_ACCURACY] if pattern == TrainerConfig().best_metric else [])):
                if scores := [(score, line["step"]) for line in own if (score := _score(line, each)) is not None]:
                    return max(scores)[1]
        return None

    def prune(self, keeping: TrainerConfig) -> None:
        best, keep = self.best_step(keeping.best_metric), keeping.max_actor_ckpt_to_keep
        if (self.path / BEST).is_symlink():
            (self.path / BEST).unlink()
        if best is not None:
            with suppress(OSError):  # Some file systems have no links.
                (self.path / BEST).symlink_to(self.checkpoint(best).relative_to(self.path))
        kept = [best, *getattr(Manifest.read(self.path), "kept", ())]
        for old in self.checkpoint_steps()[:-keep] if keep and keep > 0 else []:
            if old not in kept:
                files.remove(self.checkpoint(old))


def _score(line: dict[str, Any], pattern: str) -> float | None:
    values = [line[name] for name in line if fnmatchcase(name, pattern.removeprefix("-"))]
    return fmean(values) * (-1 if pattern.startswith("-") else 1) if values else None


def policy_folder(source: Path) -> Path:
    """The model's folder in a checkpoint, or in a run's newest one."""
    run = RunFolder(source)
    checkpoint = run.checkpoint(steps[-1]) if (steps := run.checkpoint_steps()) else source
    if (checkpoint / POLICY_FOLDER).is_dir() and (file := damaged_file(checkpoint / POLICY_FOLDER, {})):
        raise RunError(f"{file} is damaged. Give an earlier one of the run's checkpoints/step_<n>.")
    for folder in (checkpoint / POLICY_FOLDER, checkpoint):
        if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
            return folder
    if (checkpoint / POINTER_FILE).is_file():
        raise RunError(f"The adapter of {checkpoint} is only on Tinker. {how_to_download(read_pointer(checkpoint))}")
    raise RunError(f"{source} holds no checkpoint. Give a run folder, or one of its checkpoints/step_<n>.")


def run_of(model: Path) -> RunFolder | None:
    """The run that this folder is, or whose checkpoint or copy of a model it is."""
    folders = [model.resolve(), *model.resolve().parents[:3]] if model.is_dir() else []
    found = (
        each for each in folders if each == folders[0] or {each / "checkpoints", each / START} & set(folders[0].parents)
    )
    return next((RunFolder(each) for each in found if (each / "run.json").is_file()), None)


def _from_line(line: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) and isinstance(value.get("step"), int) else None


def _to_jsonl(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
