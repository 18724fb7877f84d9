"""Calling users' functions from the event loop, be they async or blocking."""

import asyncio
import inspect
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from agent_r1.processes.active_calls import ACTIVE_CALLS


@dataclass
class Deadline:
    has_passed: bool = False
    held: float = 0.0
    """The seconds for which the code under this deadline has kept the event loop to itself."""


class _ThisLoop(threading.local):
    held = 0.0


_LOOP = _ThisLoop()
_DEADLINES: ContextVar[tuple[Deadline, ...]] = ContextVar("deadlines", default=())
_LABEL: ContextVar[str | None] = ContextVar("label", default=None)
OPEN_CALLS: ContextVar[list[tuple[float, str]] | None] = ContextVar("open_calls", default=None)
"""The start and the label of each call that the current episode waits for."""


def being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__qualname__)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await a function, which runs on a thread of its own unless it is async."""
    label = name_of(function)

    def blocking() -> Any:
        with ACTIVE_CALLS.showing(label):
            return function(*args, **kwargs)

    with waiting_for(label):
        if inspect.iscoroutinefunction(function):
            return await watched(function(*args, **kwargs), label)
        result = await asyncio.wrap_future(in_thread(blocking))
        return await watched(result, label) if inspect.isawaitable(result) else result


def then(result: Any, finish: Callable[[Any], Any]) -> Any:
    """Apply `finish` to a result. If the result is awaitable, return a coroutine that does so once it is there."""

    async def later() -> Any:
        return finish(await result)

    return later() if inspect.isawaitable(result) else finish(result)


@contextmanager
def waiting_for(label: str) -> Iterator[None]:
    calls, entry = OPEN_CALLS.get(), (time.monotonic(), label)
    calls = [] if calls is None else calls
    calls.append(entry)
    try:
        yield
    finally:
        calls.remove(entry)


async def watched(work: Awaitable[Any], label: str) -> Any:
    """Await users' code, and charge it the time for which it, or a task that it starts, blocks the event loop."""
    outer = _LABEL.get()
    _LABEL.set(label)
    try:
        return await (_Watched(work, label) if isinstance(work, Coroutine) else work)
    finally:
        _LABEL.set(outer)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """An event loop for episodes, on which the tasks that users' code starts are `watched` as that code is."""
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_make_task)
    return loop


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    label = _LABEL.get()
    return asyncio.Task(_Watched(work, label) if label else work, loop=loop, **options)


class _Watched(Coroutine[Any, Any, Any]):
    def __init__(self, work: Coroutine[Any, Any, Any], label: str) -> None:
        self._work, self._label, self._deadlines = work, label, _DEADLINES.get()

    def _take_turn(self, resume: Callable[..., Any], *args: Any) -> Any:
        started, held_before = time.monotonic(), _LOOP.held
        try:
            with ACTIVE_CALLS.showing(self._label):
                return resume(*args)
        except (Exception, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            raise portable(error) from error
        finally:
            # Less what the calls within this one have booked already.
            seconds = time.monotonic() - started - (_LOOP.held - held_before)
            _LOOP.held += seconds
            for each in self._deadlines:
                each.held += seconds

    def send(self, value: Any) -> Any:
        return self._take_turn(self._work.send, value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        return self._take_turn(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __next__(self) -> Any:
        return self.send(None)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        """Forward to the wrapped coroutine, since libraries inspect a task's coroutine."""
        return getattr(self._work, name)


@asynccontextmanager
async def deadline(seconds: float | None) -> AsyncIterator[Deadline]:
    """A time-out like `asyncio.timeout` that does not count the time for which others block the loop.

    Code that overruns it by blocking the loop itself raises TimeoutError once it returns.
    """
    loop, own, outer = asyncio.get_running_loop(), Deadline(), _DEADLINES.get()
    if seconds is None or seconds == math.inf:
        yield own
        return
    end = time.monotonic() + seconds - _LOOP.held

    def left() -> float:
        return end + _LOOP.held - own.held - time.monotonic()

    timer: asyncio.Handle

    def check() -> None:
        nonlocal timer
        if (rest := left()) > 0:
            timer = loop.call_later(rest, check)
        else:
            own.has_passed = True
            timeout.reschedule(loop.time())

    timer = loop.call_later(seconds, check)
    _DEADLINES.set((*outer, own))
    try:
        async with asyncio.timeout(None) as timeout:
            yield own
    finally:
        timer.cancel()
        _DEADLINES.set(outer)
    if left() < 0 < left() + own.held:
        own.has_passed = True
        raise TimeoutError


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(portable(error))

    # Not a pool: a call that hangs past its time-out must neither use up a worker nor keep the process from ending.
    threading.Thread(target=work, daemon=True).start()
    return outcome


async def call_aside(work: Coroutine[Any, Any, Any]) -> Any:
    """Await on a second event loop, which users' async code may block without stopping ours."""

    return await call_on(own_loop("flows"), watched(work, "the flow"))


async def call_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Any]) -> Any:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


@cache
def own_loop(name: str) -> asyncio.AbstractEventLoop:
    """The process's background event loop of this name. Users' clients belong to the loop that first used them."""
    loop = new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


# A fork has none of these loops' threads, and would wait for them for ever.
os.register_at_fork(after_in_child=own_loop.cache_clear)


def portable(error: BaseException) -> BaseException:
    """The error, wrapped in a RuntimeError if it is not safe to pass through a future.

    A future cannot carry StopIteration, and SystemExit or the like would tear down the event loop.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    failure = RuntimeError(f"The function raised {error!r}.")
    failure.__cause__ = error
    return failure
