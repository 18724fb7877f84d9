"""Recorded episodes of training games, which can be replayed without the engine."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from agent_r1.errors import DataError
from agent_r1.files import write_text

FILE, FORMAT = "recordings.json", 1


@dataclass(frozen=True)
class Recording:
    opening: str
    commands: list[str]
    answers: list[str]
    """The game's answer to each command. The last one comes with the win."""

    @property
    def uses_a_lamp(self) -> bool:
        """Such a game is left to the scripted policy, since a small model learns only its way of finding the lamp."""
        return any(command.startswith("use ") for command in self.commands)


def store_recordings(data_dir: Path, by_game: Mapping[str, Recording]) -> None:
    games = {game: asdict(recording) for game, recording in by_game.items()}
    write_text(data_dir / FILE, json.dumps({"format": FORMAT, "games": games}))


def find_recording(data_dir: Path, game_relative_path: str) -> Recording | None:
    path = data_dir / FILE
    return _read(path, path.stat().st_mtime_ns).get(game_relative_path) if path.is_file() else None


@lru_cache(maxsize=1)
def _read(path: Path, modified: int) -> dict[str, Recording]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] > FORMAT:
            raise DataError(f"{path} was written by a newer agent_r1. Upgrade, or pull the demonstrations again.")
        games = {game: Recording(**fields) for game, fields in content["games"].items()}
        return {game: recording for game, recording in games.items() if not recording.uses_a_lamp}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"Cannot read {path} ({error!r}). Delete it, or pull the demonstrations again.") from error
