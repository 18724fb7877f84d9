"""The runs on show, by name. A request can name one of these, and never a path."""

import os
from collections.abc import Sequence
from pathlib import Path

from agent_r1.errors import RunError
from agent_r1.viewer.files import RunFiles
from agent_r1.viewer.metrics import MetricsLog
from agent_r1.viewer.trajectories import TrajectoryIndex

MAX_RUNS = 100
SEARCH_DEPTH = 3
"""That of runs/<project>/<experiment>/<run>."""


class Run:
    def __init__(self, files: RunFiles) -> None:
        self.files = files
        self.metrics = MetricsLog(files)
        self.trajectories = TrajectoryIndex(files)


class Shelf:
    def __init__(self, paths: Sequence[Path]) -> None:
        roots = list(
            dict.fromkeys(run for path in paths for run in _runs_in(path.expanduser().resolve()) or [path.resolve()])
        )
        if len(roots) > MAX_RUNS:
            raise RunError(f"These are {len(roots)} runs, and the viewer shows {MAX_RUNS} at most. Name fewer.")
        self._given = {_short_name(root, roots): RunFiles(root, root) for root in roots}
        for files in self._given.values():
            files.check_format()
        self._opened: dict[RunFiles, Run] = {}

    def listing(self) -> dict[str, RunFiles]:
        """Each given run, followed by the evaluations and earlier runs that it holds by now."""
        found = {}
        given = {files.path for files in self._given.values()}
        for name, files in self._given.items():
            found[name] = files
            inner = (each for each in files.inner_runs() if files.path / each not in given)
            found |= {f"{name}/{each}": RunFiles(files.path / each, files.root) for each in inner}
        return found

    def open(self, name: str) -> Run | None:
        if (files := self._given.get(name) or self.listing().get(name)) is None:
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
