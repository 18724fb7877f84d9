"""Looking up the entry points of installed packages."""

import os
import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points


def installed_under(group: str) -> list[EntryPoint]:
    """The entry points of a group. Reading metadata is slow, so it is cached until a folder of packages changes."""
    folders = tuple((folder, os.stat(folder).st_mtime_ns) for folder in sys.path if os.path.isdir(folder))
    return [point for point in _read(folders) if point.group == group]


@lru_cache(1)
def _read(folders: tuple[tuple[str, int], ...]) -> list[EntryPoint]:
    found = entry_points()
    return [point for group in found.groups if group.startswith("agent_r1.") for point in found.select(group=group)]
