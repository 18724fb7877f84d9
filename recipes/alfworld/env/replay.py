"""A game that answers from its recording, which spares the engine's load."""

from collections.abc import Awaitable, Callable

from recipes.alfworld.demonstrations.recordings import Recording
from recipes.alfworld.env.scene import Playable, Scene


class Replay:
    """A game replayed from its recording. It has no state, and at any other command the engine takes over."""

    def __init__(self, recording: Recording, start_game: Callable[[], Awaitable[Playable]]) -> None:
        self._recording, self._start_game = recording, start_game
        self._played = 0
        self._game: Playable | None = None
        self.scene = self._recorded_scene()

    async def step(self, command: str) -> Scene:
        if self._game is None and command not in self.scene.commands:
            self._game = await self._start_game()
            for earlier in self._recording.commands[: self._played]:
                await self._game.step(earlier)
        self._played += 1
        self.scene = await self._game.step(command) if self._game else self._recorded_scene()
        return self.scene

    def _recorded_scene(self) -> Scene:
        text = [self._recording.opening, *self._recording.answers][self._played]
        following = tuple(self._recording.commands[self._played :][:1])
        return Scene(text, following, won=not following, state="recorded")
