"""The runs on show, by name. A request can name one of these, and never a path."""

from collections.abc import Sequence
from pathlib import Path

from agent_r1.viewer.files import RunFiles
from agent_r1.viewer.metrics import MetricsLog
from agent_r1.viewer.trajectories import TrajectoryIndex


class Run:
    def __init__(self, files: RunFiles) -> None:
        self.files = files
        self.metrics = MetricsLog(files)
        self.trajectories = TrajectoryIndex(files)


class Shelf:
    def __init__(self, paths: Sequence[Path]) -> None:
        roots = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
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


def _short_name(path: Path, paths: list[Path]) -> str:
    """The shortest end of the path that tells it from the others."""
    ends = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
    return "/".join(next(end for end in ends if sum(other.parts[-len(end) :] == end for other in paths) == 1))
