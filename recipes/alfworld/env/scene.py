"""What a worker answers. Both sides import this file, so it needs neither the engine nor agent_r1."""

from dataclasses import dataclass
from typing import Protocol

NOTHING_HAPPENS = "Nothing happens."


@dataclass(frozen=True)
class Scene:
    text: str
    commands: tuple[str, ...]
    """The commands that the game admits now, in the wording of its own grammar."""
    won: bool
    state: str
    """How the room differs from its start. Routes that leave it the same have the same state."""


class Playable(Protocol):
    scene: Scene

    async def step(self, command: str) -> Scene: ...


@dataclass(frozen=True)
class Failure:
    cause: str
