"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from agent_r1.noticeboard import BOARD

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM)
STUCK_SECONDS = 1.0


class RunInterrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class StopRequest:
    """Sampling is dropped at once, since it changes no weights. An update or a save is finished first."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._cancel: Callable[[], object] = lambda: None

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._handle) for number in SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        # The next Ctrl-C ends the process, which the run folder survives as it does any crash.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._signal = self._signal or number
        self._cancel()
        thread, long_ago = threading.get_native_id(), time.monotonic() - STUCK_SECONDS
        if any(notice.thread == thread and notice.since < long_ago for notice in BOARD.notices()):
            # Users' async code is blocking the loop, which would never get to the cancellation.
            raise asyncio.CancelledError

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
