"""Reading the files that rows name, which lie beside their task file."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from agent_r1.data.columns import is_blank
from agent_r1.data.layouts import structured_cell
from agent_r1.data.tables import Record

SANDBOX_FILES = "sandbox_files"
MAX_FILES, MAX_BYTES = 10_000, 2**30


class Attachments:
    """The files beside one table's source. Each is read once, however many rows name it."""

    def __init__(self, source: str) -> None:
        self._source = Path(source).absolute()
        self._folder = self._source.parent if self._source.is_file() else Path.cwd()
        self._read = cache(self._read_path)

    def added_to(self, row: Record) -> Record:
        """The row with contents in place of paths, so that its task and its fingerprint follow the contents."""
        if SANDBOX_FILES not in row:
            return row
        given = row[SANDBOX_FILES]
        if isinstance(given, str) and (start := re.match(r"\s*[\[{]", given)):
            given = structured_cell(row, SANDBOX_FILES, list if "[" in start[0] else dict, "paths, or names and texts")
        return row | {SANDBOX_FILES: self._sandbox_files({} if is_blank(given) else given)}

    def _sandbox_files(self, given: Any) -> dict[str, str | bytes]:
        if isinstance(given, Mapping):
            # Arrow gives each row the names of all.
            files = {_within(name): content for name, content in given.items() if content is not None}
            if odd := [name for name, content in files.items() if not isinstance(content, str | bytes)]:
                raise ValueError(f"the column '{SANDBOX_FILES}' must give a text for {odd[0]!r:.60}.")
            return files
        files = {}
        for path in given if isinstance(given, list) else [given]:
            found = self._read(_within(path))
            if twice := files.keys() & found.keys():
                raise ValueError(f"two paths in the column '{SANDBOX_FILES}' hold a file {min(twice)}. Rename one.")
            files |= found
        return files

    def _read_path(self, name: str) -> dict[str, bytes]:
        path, files, size = self._folder / name, {}, 0
        if not path.exists():
            raise ValueError(f"the column '{SANDBOX_FILES}' names {path}, which does not exist. Correct that path.")
        for each in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            if each == self._source:
                raise ValueError(f"the column '{SANDBOX_FILES}' would show code the task file. Name a subfolder.")
            if (size := size + each.stat().st_size) > MAX_BYTES or len(files) == MAX_FILES:
                raise ValueError(f"{path} is over the limit of {MAX_FILES} files and 1 GiB. Name less of it.")
            files[each.relative_to(path if path.is_dir() else path.parent).as_posix()] = each.read_bytes()
        return dict(sorted(files.items()))


def _within(name: Any) -> str:
    """A task file may come from anyone, and must not name other files of this machine."""
    path = PurePosixPath(name.strip().replace("\\", "/")) if isinstance(name, str) else None
    if path is None or path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"the column '{SANDBOX_FILES}' has {name!r:.80}. Give a path within the folder, like a/b.csv.")
    return str(path)
