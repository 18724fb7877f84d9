"""The games that are open. The episodes of a game share one load of it, and each plays a fork of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import lru_cache

from agent_r1.errors import ConfigError
from recipes.alfworld.env.games import GameFile
from recipes.alfworld.env.processes import Worker, launcher
from recipes.alfworld.env.scene import Scene


@dataclass(frozen=True)
class Limits:
    workers: int
    """How many workers compute at once."""
    max_open_games: int
    engine_timeout: float
    """Seconds for one load or step, not counting the wait for a turn."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value <= 0:
                raise ConfigError(f"recipe.{key} must be positive, not {value}.")


@dataclass
class Game:
    """One episode's copy of a game, in a worker of its own."""

    scene: Scene
    worker: Worker
    _pool: "GamePool"

    async def step(self, command: str) -> Scene:
        self.scene = await self._pool.ask(self.worker, command)
        return self.scene


@dataclass
class _Original:
    """A loaded game at its start, from which its episodes' copies are forked."""

    episodes: int = 0
    has_place: bool = False
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    loaded: tuple[Worker, Scene] | None = None


class GamePool:
    def __init__(self, limits: Limits) -> None:
        self._timeout = limits.engine_timeout
        self._turns = asyncio.Semaphore(limits.workers)
        self._places = asyncio.Semaphore(limits.max_open_games)
        self._originals: dict[GameFile, _Original] = {}

    @asynccontextmanager
    async def open(self, file: GameFile) -> AsyncIterator[Game]:
        original = self._originals.setdefault(file, _Original())
        original.episodes += 1
        try:
            # A load that fails costs only the episode that tried it: the next in line tries again.
            async with original.loading:
                holder, scene = await self._load(file, original)
                worker = await holder.fork(str(file))
            with closing(worker):
                yield Game(scene, worker, self)
        finally:
            self._leave(original)

    async def ask(self, worker: Worker, request: str) -> Scene:
        async with self._turns:
            return await worker.ask(request, self._timeout)

    async def _load(self, file: GameFile, original: _Original) -> tuple[Worker, Scene]:
        if not original.has_place:
            original.has_place = await self._places.acquire()
        if original.loaded is None or not original.loaded[0].is_alive:
            async with self._turns:
                text = file.read()
                holder = await launcher().fork(str(file))
                original.loaded = holder, await holder.ask(text, self._timeout)
        return original.loaded

    def _leave(self, original: _Original) -> None:
        """Note that an episode has left a game, and unload the other idle games.

        The game that was left last stays loaded, for a group whose rollouts come one after another.
        """
        original.episodes -= 1
        if original.episodes:
            return
        if original.has_place:
            original.has_place = False
            self._places.release()
        for file, other in list(self._originals.items()):
            if other is not original and not other.episodes:
                del self._originals[file]
                if other.loaded:
                    other.loaded[0].close()


def shared_pool(limits: Limits) -> GamePool:
    return _pool_of(asyncio.get_running_loop(), limits)


@lru_cache(maxsize=1)
def _pool_of(loop: asyncio.AbstractEventLoop, limits: Limits) -> GamePool:
    """The pool for this event loop, to which its semaphores belong. A pool that is dropped ends its workers."""
    return GamePool(limits)
