"""Timing a batch's episodes, and warning of the stragglers while they still run."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from agent_r1.errors import Notify
from agent_r1.processes.concurrency import OPEN_CALLS
from agent_r1.trajectory import Episode

SLOW_FACTOR = 5
MIN_SECONDS = 10.0
LONG_CALL_SECONDS = 60.0
SILENT_SECONDS = 600.0
"""How long a batch may go without an episode ending before a warning, when most hang and give no typical time."""
MAX_NAMED = 3


class Stragglers:
    def __init__(self, total: int, notify: Notify) -> None:
        self._total, self._notify = total, notify
        self._running: dict[int, tuple[str, float, list[tuple[float, str]]]] = {}
        self._durations: list[float] = []
        self._last_end = time.monotonic()
        self._named = 0

    @contextmanager
    def timing(self, episode: Episode) -> Iterator[None]:
        started, calls = time.monotonic(), list[tuple[float, str]]()
        self._running[id(episode)] = episode.id, started, calls
        OPEN_CALLS.set(calls)
        try:
            yield
        finally:
            self._running.pop(id(episode), None)
            self._last_end = time.monotonic()
            episode.seconds = self._last_end - started
            self._durations.append(episode.seconds)

    async def watch(self) -> None:
        while self._named < MAX_NAMED:
            await asyncio.sleep(MIN_SECONDS / 10)
            self._name_the_slow(time.monotonic())

    def _name_the_slow(self, now: float) -> None:
        usual = median(self._durations) if 2 * len(self._durations) >= self._total else None
        for key, (name, started, calls) in list(self._running.items()):
            since, label = max(calls, default=(now, ""))
            is_slow = usual is not None and now - started > max(MIN_SECONDS, SLOW_FACTOR * usual)
            is_stuck = now - since > LONG_CALL_SECONDS or now - self._last_end > SILENT_SECONDS
            if (is_slow or is_stuck) and self._named < MAX_NAMED:
                del self._running[key]
                self._named += 1
                others = "" if usual is None else f", where most took {usual:.1f} s"
                place = (
                    f"has been in {label} for {now - since:.0f} s" if label else "waits in its flow or for the model"
                )
                self._notify(
                    f"Episode {name} is still running after {now - started:.0f} s{others}. It {place}. "
                    "actor_rollout_ref.rollout.agent.episode_timeout ends such episodes."
                )
