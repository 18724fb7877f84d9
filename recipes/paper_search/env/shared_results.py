"""A cache whose entries are shared from the moment that they are first asked for."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SharedResults(Generic[K, V]):
    """An async LRU cache that also shares pending results, as a group's rollouts ask for the same things at once.

    Failures are not kept. It is for one event loop.
    """

    def __init__(
        self, compute: Callable[[list[K]], Coroutine[Any, Any, list[V]]], batch_size: int, capacity: int
    ) -> None:
        self._compute = compute
        self._batch_size = batch_size
        self._entries: LRUCache[K, tuple[asyncio.Task[list[V]], int]] = LRUCache(capacity)

    @classmethod
    def one_by_one(cls, compute: Callable[[K], Awaitable[V]], capacity: int) -> "SharedResults[K, V]":
        """A cache over a function of one key, for a service that takes no batches."""

        async def compute_each(keys: list[K]) -> list[V]:
            return [await compute(key) for key in keys]

        return cls(compute_each, 1, capacity)

    async def get(self, keys: Sequence[K]) -> list[V]:
        entries = {key: self._entries[key] for key in keys if key in self._entries}
        missing = [key for key in dict.fromkeys(keys) if key not in entries]
        for start in range(0, len(missing), self._batch_size):
            batch = missing[start : start + self._batch_size]
            task = asyncio.create_task(self._compute(batch))
            task.add_done_callback(partial(self._forget_if_failed, batch))
            for place, key in enumerate(batch):
                entries[key] = self._entries[key] = (task, place)
        # Shielded: an episode that gives up must not take the result from the others.
        return [(await asyncio.shield(task))[place] for task, place in map(entries.__getitem__, keys)]

    def _forget_if_failed(self, keys: list[K], task: asyncio.Task[list[V]]) -> None:
        if task.cancelled() or task.exception():
            for key in keys:
                self._entries.pop(key, None)
