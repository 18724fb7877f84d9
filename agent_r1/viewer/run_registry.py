"""The runs on show, by name. A request can name one of these, and never a path."""

import json
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent_r1.config.keys import flatten
from agent_r1.config.secrets import without_secrets
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import RunError
from agent_r1.runs.folder import STATUS_FILE
from agent_r1.runs.status import Status
from agent_r1.viewer.files import RunFiles, Stamp
from agent_r1.viewer.metrics import MetricsLog
from agent_r1.viewer.trajectories import TrajectoryIndex

MAX_RUNS = 100
SEARCH_DEPTH = 3
"""How many folders deep to look for runs: enough for runs/<project>/<experiment>/<run>."""
WATCHED = ("run.json", "report.json", STATUS_FILE, "metrics.jsonl", "errors.jsonl", "config.yaml", "rollouts")
SILENT_SECONDS = 3600
"""The time without a write after which a run on another machine is no longer taken to be running."""


class Run:
    def __init__(self, files: RunFiles) -> None:
        self.files = files
        self.metrics = MetricsLog(files)
        self.trajectories = TrajectoryIndex(files)
        self.failures = self.trajectories.failures
        self._settings: tuple[Stamp, dict[str, Any]] | None = None

    def settings(self) -> dict[str, Any]:
        path, stamp = self.files.locate("config.yaml"), self.files.stamp("config.yaml")
        if self._settings is None or self._settings[0] != stamp:
            content = read_yaml(path) if path.is_file() else {}
            if not isinstance(content, dict):
                raise RunError(f"{path} holds no settings. Restore the file.")
            self._settings = stamp, without_secrets(flatten(content))
        return self._settings[1]


def idle_seconds(files: RunFiles) -> float:
    return time.time() - max(map(files.stamp, WATCHED))[0] / 1e9


def status_of(files: RunFiles) -> Status:
    try:
        status = Status(**json.loads(files.locate(STATUS_FILE).read_bytes())).as_of_now()
    except FileNotFoundError:
        return Status("finished" if files.locate("report.json").is_file() else "unknown")
    except (ValueError, TypeError, RunError) as error:
        return Status("unknown", cause=f"Cannot read {files.path / STATUS_FILE}: {error}")
    if status.state == "running" and status.is_elsewhere and idle_seconds(files) > SILENT_SECONDS:
        return replace(status, state="unknown", cause=f"It was running on {status.host}, and has since been silent.")
    return status


class RunRegistry:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [path.expanduser().resolve() for path in paths]
        for path in self._paths:
            if not path.is_dir() or os.path.lexists(path / "run.json"):
                RunFiles(path, path).check_format()
        if len(roots := self._search()) > MAX_RUNS:
            raise RunError(f"These are {len(roots)} runs, and the viewer shows {MAX_RUNS} at most. Name fewer.")
        self._names: dict[Path, str] = {}
        self._listed: dict[str, RunFiles] = {}
        self._opened: dict[RunFiles, Run] = {}
        self._lock = threading.Lock()

    def _search(self) -> list[Path]:
        return list(dict.fromkeys(run for path in self._paths for run in _runs_in(path)))

    def listing(self) -> dict[str, RunFiles]:
        """Each run that is there by now, followed by its evaluations and earlier runs. A run keeps its name."""
        with self._lock:
            roots, found = self._search(), {}
            self._names = {root: name for root, name in self._names.items() if root in roots}
            for root in [root for root in roots if root not in self._names][: MAX_RUNS - len(self._names)]:
                self._names[root] = _short_name(root, roots)
            for root, name in self._names.items():
                found[name] = files = RunFiles(root, root)
                inner = (each for each in files.inner_runs() if root / each not in self._names)
                found |= {f"{name}/{each}": RunFiles(root / each, root) for each in inner}
            self._listed = found
            return found

    def open(self, name: str) -> Run | None:
        if (files := self._listed.get(name) or self.listing().get(name)) is None:
            return None
        if files not in self._opened:
            files.check_format()
            self._opened[files] = Run(files)
        return self._opened[files]


def _runs_in(path: Path, depth: int = SEARCH_DEPTH) -> list[Path]:
    if os.path.lexists(path / "run.json"):
        return [path]
    folders = sorted(each for each in path.glob("[!.]*/") if not each.is_symlink()) if depth else []
    runs = [run for folder in folders for run in _runs_in(folder, depth - 1)]
    # The first is the one that the page opens with, so evaluations go last.
    return sorted(runs, key=lambda run: (run / "report.json").exists())


def _short_name(path: Path, paths: list[Path]) -> str:
    """The shortest end of the path that tells it from the others. `eval` only numbers its folders."""
    ends = (path.parts[-length:] for length in range(1 + path.name.isdigit(), len(path.parts) + 1))
    return "/".join(next(end for end in ends if sum(other.parts[-len(end) :] == end for other in paths) == 1))
