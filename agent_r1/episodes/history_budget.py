"""Keeping the histories of running episodes within the sampler's cache.

If more conversations grow at once than the cache holds, each evicts the others and every turn computes its whole
history again. So an episode that builds on its earlier turns first waits until its expected length fits.

The wait only saves work. Those who hold the cache may in turn be waiting for the waiter, as when a flow limits its own
concurrency, so it ends once the sampler has been idle for a while.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class HistoryBudget:
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = self._free = cache_tokens
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()
        self._started = self._finished = 0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self._started += 1
        try:
            yield
        finally:
            self._finished += 1

    async def reserve(self, tokens: int, idle_seconds: float) -> int:
        """Wait for room in the cache, first come first served, and return the number of tokens to release later."""
        tokens = min(tokens, self._capacity)
        async with self._queue:
            while self._free < tokens:
                self._released.clear()
                finished = self._finished
                try:
                    await asyncio.wait_for(self._released.wait(), idle_seconds)
                except TimeoutError:
                    if self._started == finished:
                        break
            self._free -= tokens
        return tokens

    def release(self, tokens: int) -> None:
        self._free += tokens
        self._released.set()
