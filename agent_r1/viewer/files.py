"""A run folder's files. Every read goes through here, so that no link leads out of the folder that the user gave."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.errors import RunError
from agent_r1.runs.folder import FORMAT_VERSION
from agent_r1.runs.manifest import MANIFEST_FILE

SPLITS = ("train", "val")
ROLLOUT_NAME = re.compile(r"(train|val)_([0-9]{6,})\.parquet")
INNER_RUNS = ("evaluations", "previous")

Stamp = tuple[int, int, int]
"""Modification time in nanoseconds, size and inode. It changes when the file does."""
ABSENT: Stamp = (0, 0, 0)


@dataclass(frozen=True)
class RunFiles:
    path: Path
    root: Path
    """The folder that the user gave: `path` itself, or the run that holds it."""

    def is_inside(self, name: str) -> bool:
        return Path(os.path.realpath(self.path / name)).is_relative_to(self.root)

    def locate(self, name: str) -> Path:
        if not self.is_inside(name):
            raise RunError(f"{self.path / name} links to a place outside the run folder. Replace the link with a copy.")
        return self.path / name

    def stamp(self, name: str) -> Stamp:
        try:
            status = (self.path / name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        return status.st_mtime_ns, status.st_size, status.st_ino

    def read_json(self, name: str, keys: list[str]) -> dict[str, Any]:
        try:
            content = json.loads(self.locate(name).read_bytes())
            return {key: content[key] for key in keys}
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"Cannot read {self.path / name} ({error!r}). Restore the file.") from error

    def check_format(self) -> None:
        if not self.locate("run.json").is_file():
            raise RunError(
                f"{self.path} is not a run folder (it has no run.json). Give one: train and eval print theirs."
            )
        if self.read_json("run.json", ["format_version"])["format_version"] not in range(FORMAT_VERSION + 1):
            raise RunError(f"{self.path} was written by a newer agent_r1. Upgrade to open it.")

    def measured_since(self) -> int:
        if not self.locate(MANIFEST_FILE).is_file():
            return 0
        return self.read_json(MANIFEST_FILE, ["measured_since"])["measured_since"]

    def inner_runs(self) -> Iterator[str]:
        for parent in INNER_RUNS:
            names = (f"{parent}/{path.parent.name}" for path in self.path.glob(f"{parent}/*/run.json"))
            yield from sorted(filter(self.is_inside, names), key=lambda name: (len(name), name))

    def iterations(self) -> dict[str, list[int]]:
        folder = self.locate("rollouts")
        found = list(filter(None, map(ROLLOUT_NAME.fullmatch, os.listdir(folder) if folder.is_dir() else [])))
        return {split: sorted(int(name[2]) for name in found if name[1] == split) for split in SPLITS}

    @contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        path = self.locate(name)
        if not path.is_file():
            raise RunError(f"There is no {path}. A resumed run drops what came after its checkpoint: choose another.")
        try:
            with pq.ParquetFile(path) as file:
                yield file
        except (pa.ArrowException, OSError, KeyError) as error:
            raise RunError(f"Cannot read {path} as rollouts ({error}). Restore the file, or remove it.") from error


def read_rows(file: pq.ParquetFile, rows: list[int], columns: list[str]) -> dict[int, pa.Table]:
    """Read these rows by number, each as a table of one row. Only the row groups that hold them are read."""
    found: dict[int, pa.Table] = {}
    start = 0
    for group in range(file.num_row_groups):
        end = start + file.metadata.row_group(group).num_rows
        if here := [row for row in rows if start <= row < end]:
            table = file.read_row_group(group, columns, use_threads=False)
            found |= {row: table.slice(row - start, 1) for row in here}
        start = end
    return found
