"""The signals that ask a run to stop."""

import asyncio
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from agent_r1.processes.active_calls import ACTIVE_CALLS

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STUCK_SECONDS = 1.0
ECHO_SECONDS = 1.0
"""How long after the first signal a SIGINT is the same request: `timeout` signals the process, then its group."""
READER_SECONDS = 0.25

_listeners: list[Callable[[int], object]] = []
_request: tuple[int, float] | None = None
"""The first signal, and when it came."""
_handling = threading.Lock()


class RunInterrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


@contextmanager
def on_stop_signal(listener: Callable[[int], object]) -> Iterator[None]:
    """Call `listener` on the first stop signal, if this is the innermost such context.

    Later signals leave the run to save, except for another Ctrl-C, which kills it.
    """
    global _request
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # nohup asks for SIGHUP to be ignored.
    numbers = [each for each in SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    with handlers_restored():
        _listeners.append(listener)
        try:
            for number in numbers:
                signal.signal(number, _handle)
            if _request:
                listener(_request[0])
            yield
        finally:
            _listeners.pop()
            if not _listeners:
                _request = None


@contextmanager
def interrupted_by_signals() -> Iterator[None]:
    """A context in which a stop signal raises RunInterrupted, for where nothing has to be finished first."""
    received: list[int] = []

    def interrupt() -> None:
        raise RunInterrupted(received[0])

    def listen(number: int) -> None:
        received.append(number)
        if loop := asyncio._get_running_loop():
            # Between two tasks' turns, since within one it would pass for the failure of an episode.
            loop.call_soon_threadsafe(interrupt)
        else:
            interrupt()

    with on_stop_signal(listen):
        try:
            yield
        except BaseException as error:
            # A library may have turned it into an error of its own.
            if received and not isinstance(error, RunInterrupted):
                interrupt()
            raise
        if _request and threading.current_thread() is threading.main_thread():
            # The work was done before it could stop, but a sweep must not go on to its next run.
            raise RunInterrupted(_request[0])


@contextmanager
def handlers_restored() -> Iterator[None]:
    """Restore the stop signals' handlers on exit, as a library may set its own."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _handle(number: int, frame: object) -> None:
    # Python would run one handler within the other, for as many signals as come.
    if _listeners and _handling.acquire(blocking=False):
        try:
            _respond(number)
        finally:
            _handling.release()


def _respond(number: int) -> None:
    global _request
    if _request is None:
        _request = number, time.monotonic()
        _discard_unread_output()
        _listeners[-1](number)
    elif number == signal.SIGINT and time.monotonic() - _request[1] > ECHO_SECONDS:
        # The run folder survives this as it does any crash, and the supervisor ends the children.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    thread, long_ago = threading.get_native_id(), time.monotonic() - STUCK_SECONDS
    if any(call.thread == thread and call.since < long_ago for call in ACTIVE_CALLS.calls()):
        # Users' async code is blocking the loop, which would never get to the cancellation.
        raise asyncio.CancelledError


def _discard_unread_output() -> None:
    """Send stdout and stderr to the null device if their reader has gone, since printing would raise.

    The terminal may have closed, or the same signal may have ended `tee`.
    """
    for descriptor in (1, 2):
        with suppress(OSError):
            poll = select.poll()
            poll.register(descriptor, 0)
            events = poll.poll(1000 * READER_SECONDS * stat.S_ISFIFO(os.fstat(descriptor).st_mode))
            if any(event & (select.POLLERR | select.POLLHUP) for _, event in events):
                with open(os.devnull, "wb") as null:
                    os.dup2(null.fileno(), descriptor)
