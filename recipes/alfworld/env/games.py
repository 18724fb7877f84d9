"""Where a game is stored: under games/ in the data folder or, as the release has it, still inside games.zip."""

import json
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

from agent_r1.errors import DataError

FOLDER, ARCHIVE = "games", "games.zip"


@dataclass(frozen=True)
class GameFile:
    path: Path
    member: str | None = None
    """The game's name within the archive, if `path` is one."""

    def __str__(self) -> str:
        return str(self.path / (self.member or ""))

    def read(self) -> str:
        try:
            content = _archive(self.path).read(self.member) if self.member else self.path.read_bytes()
            return content.decode("utf-8-sig")
        except (OSError, UnicodeDecodeError, BadZipFile, zlib.error) as error:
            raise DataError(f"Cannot read the game {self} ({error}). Delete it, and pull the data again.") from error


def find_game(data_dir: Path, relative_path: str) -> GameFile:
    relative = PurePosixPath(relative_path)
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"extra_info.game_relative_path must lie inside {FOLDER}/, but is {relative_path!r:.200}.")
    if (path := data_dir / FOLDER / relative).is_file():
        return GameFile(path)
    if (archive := data_dir / ARCHIVE).is_file():
        for member in (f"{FOLDER}/{relative}", str(relative)):
            if member in _archive(archive).NameToInfo:
                return GameFile(archive, member)
    raise ValueError(
        f"the game {relative} is neither in {data_dir / FOLDER} nor in {archive}. "
        "Set recipe.data_dir to the folder that holds one of them, or run: agent-r1 dataset pull alfworld"
    )


def placing_template(game_text: str) -> str:
    """The game's command for placing an object: "put {o} in/on {r}" in older games, "move {o} to {r}" in newer."""
    found = re.search(r'action PutObject \{\s*template :: "(.*?)"', json.loads(game_text)["grammar"])
    if found is None:
        raise ValueError("the game's grammar has no action PutObject, as ALFWorld's have.")
    return found[1]


def _archive(path: Path) -> ZipFile:
    return _open_archive(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _open_archive(path: Path, modified: int) -> ZipFile:
    try:
        return ZipFile(path)
    except (OSError, BadZipFile) as error:
        raise DataError(f"Cannot read {path} ({error}). Delete it, and run: agent-r1 dataset pull alfworld") from error
