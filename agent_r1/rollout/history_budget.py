"""Keeping the histories of running episodes within the sampler's cache.

If more conversations grow at once than the cache holds, each evicts the others and every turn computes its whole
history again. So an episode that builds on its earlier turns first waits until its expected length fits.
"""

import asyncio


class HistoryBudget:
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = self._free = cache_tokens
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    async def reserve(self, tokens: int) -> int:
        """Wait, first come first served, and return the amount to release later."""
        tokens = min(tokens, self._capacity)
        async with self._queue:
            while self._free < tokens:
                self._released.clear()
                await self._released.wait()
            self._free -= tokens
        return tokens

    def release(self, tokens: int) -> None:
        self._free += tokens
        self._released.set()
