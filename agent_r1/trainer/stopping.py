"""Graceful stopping: a stop signal ends the run at a point where it can be saved."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from agent_r1.processes.signals import RunInterrupted, on_stop_signal

T = TypeVar("T")


class StopRequest:
    """A pending stop signal. It cancels sampling at once, but lets an update or a save finish."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._cancel: Callable[[], object] = lambda: None

    def listening(self) -> AbstractContextManager[None]:
        return on_stop_signal(self._note)

    def _note(self, number: int) -> None:
        self._signal = number
        self._cancel()

    def check(self) -> None:
        if self._signal is not None:
            raise RunInterrupted(self._signal)

    def run(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
        task = loop.create_task(work)
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        if self._signal is not None:
            task.cancel()
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            self.check()
            raise
        finally:
            self._cancel = lambda: None
