"""The run's pool of worker processes. It runs on an event loop of its own, which users' code cannot block."""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import psutil

from agent_r1.config.schema import EpisodeConfig
from agent_r1.errors import RunError
from agent_r1.processes.concurrency import in_thread
from agent_r1.processes.workers.nodes import servers_on_nodes
from agent_r1.processes.workers.shared import SharedObjects, surroundings
from agent_r1.processes.workers.wire import (
    LENGTH,
    SETTINGS,
    Call,
    Limit,
    Outcome,
    OutOfMemory,
    OutOfTime,
    Question,
    frame,
)
from agent_r1.processes.workers.worker_server import WorkerServer

PATIENCE_SECONDS = 0.05
"""How long a call waits for a busy worker before another is started, so that quick calls share a few."""
LOADING_AT_ONCE = min(8, max(2, (os.cpu_count() or 1) // 2))
"""The most new workers that may import at once. More would only slow each other, and fill the memory."""
LOADING_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Request:
    call: Call
    offers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions, by name, that the worker may call in the run's process during the call."""


@dataclass(eq=False)
class Process:
    id: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    is_alive: bool = True
    peak_bytes: int = 0
    first_bytes: int = 0
    """The worker's peak memory after its first call, with all that the user's code imports."""
    has_zombies: bool = False
    is_checked: bool = True
    surroundings: object = None

    async def receive(self) -> bytes:
        return await self.reader.readexactly(LENGTH.unpack(await self.reader.readexactly(LENGTH.size))[0])


class Pool:
    def __init__(self, config: EpisodeConfig, modules: Sequence[str], shared: SharedObjects | None) -> None:
        self._config, self._starts_early = config, bool(modules)
        self.shared = shared
        self.batches = 0
        """The number of batches that are under way."""
        self.releases: set[Future[None]] = set()
        self._cap = config.process_memory_gb * 1e9
        on_nodes = servers_on_nodes(modules) if config.isolation == "cluster" else None
        self._server = on_nodes or WorkerServer(modules)
        # Apart, or environments that hold every place would wait for ever for their tools.
        self._places = {for_episode: asyncio.Semaphore(config.max_processes) for for_episode in (False, True)}
        self._idle: asyncio.LifoQueue[Process] = asyncio.LifoQueue()
        self._turn = asyncio.Lock()
        self._busy: set[Process] = set()
        self._loading: set[Process] = set()
        self._calls = self._worker_bytes = 0
        self._weighing: asyncio.Task[None] | None = None

    def prepare(self) -> None:
        """Start the fork server early, so that it imports the user's modules while the first replies are sampled."""
        if self._starts_early:
            self._server.start()

    async def run_in_unchecked(self, request: Request) -> None:
        """Run the request in each idle worker that has put off a check of its shared state."""
        async with self._turn:
            idle = [self._idle.get_nowait() for _ in range(self._idle.qsize())]
            try:
                runs = [self.run_in(process, request) for process in idle if not process.is_checked]
                results = await asyncio.gather(*runs, return_exceptions=True)
            finally:
                for process in reversed(idle):
                    self._keep_or_end(process)
        if failure := next(filter(None, results), None):
            raise failure

    async def run(self, request: Request) -> Any:
        process = await self.take(for_episode=False)
        self._calls += 1
        try:
            return await self.run_in(process, request)
        finally:
            self._calls -= 1
            self.give_back(process, for_episode=False)

    async def take(self, for_episode: bool) -> Process:
        await self._places[for_episode].acquire()
        try:
            return await self._find(0 if for_episode else PATIENCE_SECONDS)
        except BaseException:
            self._places[for_episode].release()
            raise

    async def _find(self, patience: float) -> Process:
        async with self._turn:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        while (process := await self._idle.get()).reader.at_eof():
                            self._end(process)
                        return process
                if len(self._loading) < LOADING_AT_ONCE and self._has_room():
                    break
                patience = LOADING_POLL_SECONDS
            number, connection = await asyncio.wrap_future(in_thread(self._server.fork))
            self._loading.add(process := Process(number, *await asyncio.open_unix_connection(sock=connection)))
            return process

    def _has_room(self) -> bool:
        """Whether to start another worker: there is memory for it, or no running call will free one.

        Each worker may hold something large, such as a reward model.
        """
        needed = (len(self._loading) + 2) * self._worker_bytes
        return not self._calls or self._config.isolation == "cluster" or psutil.virtual_memory().available > needed

    def give_back(self, process: Process, for_episode: bool) -> None:
        self._loading.discard(process)
        self._keep_or_end(process)
        self._places[for_episode].release()

    def _keep_or_end(self, process: Process) -> None:
        # One that has grown is replaced, so that a slow leak does not fail whichever call comes last.
        is_worn = process.peak_bytes >= (process.first_bytes + self._cap) / 2 or process.has_zombies
        if process.is_alive and not (is_worn and process.is_checked):
            self._idle.put_nowait(process)
        elif process.is_alive:
            self._end(process)

    async def run_in(self, process: Process, request: Request) -> Any:
        self._busy.add(process)
        if self._weighing is None or self._weighing.done():
            self._weighing = asyncio.create_task(self._weigh_while_busy())
        try:
            outcome = await self._converse(process, request)
        except BaseException as error:
            code = await asyncio.wrap_future(self._end(process))
            if process.peak_bytes > self._cap:
                cap = f"{self._config.process_memory_gb:g} GB ({SETTINGS}.process_memory_gb)"
                raise OutOfMemory(f"{request.call.label} used more memory than {cap}") from None
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                raise RunError(f"The worker process of {request.call.label} died ({cause}).") from None
            raise
        finally:
            self._busy.discard(process)
        return outcome.result()

    async def _converse(self, process: Process, request: Request) -> Outcome:
        known, process.surroundings = process.surroundings, self.shared and surroundings()
        news = None if known == process.surroundings else process.surroundings
        process.writer.write(frame((sys.path, news, request.call), request.call.label))
        limit = Limit()
        while True:
            seconds = limit.seconds or self._config.process_timeout
            try:
                async with asyncio.timeout(seconds):
                    data = await process.receive()
            except TimeoutError:
                label = limit.label or request.call.label
                advice = "" if limit.seconds else f" ({SETTINGS}.process_timeout)"
                raise OutOfTime(f"{label} gave no answer within {seconds:g} s{advice}") from None
            message = pickle.loads(data)
            if isinstance(message, Limit):
                limit = message
                self._loading.discard(process)
            elif isinstance(message, Question):
                process.writer.write(frame(await _answer(message, request), request.call.label))
            else:
                process.peak_bytes = max(process.peak_bytes, message.peak_bytes)
                if not process.first_bytes:
                    process.first_bytes = self._worker_bytes = message.peak_bytes
                process.has_zombies, process.is_checked = message.has_zombies, message.is_checked
                if process.peak_bytes > self._cap:
                    raise MemoryError
                return message

    def _end(self, process: Process) -> Future[int]:
        def end() -> int:
            # Killed first: a worker that saw its connection close would leave, and orphan its children.
            try:
                return self._server.end(process.id)
            finally:
                loop.call_soon_threadsafe(process.writer.transport.abort)

        loop, process.is_alive = asyncio.get_running_loop(), False
        return in_thread(end)

    async def _weigh_while_busy(self) -> None:
        """Poll the busy workers' memory, and fail the call of any that is over the cap.

        A limit on the address space would instead break whatever reserves much of it, such as torch or Java.
        """
        cost = 0.0
        while self._busy:
            await asyncio.sleep(max(self._server.weighing_seconds, 20 * cost))
            started = time.thread_time()
            sizes = await self._server.sizes() if self._busy else {}
            for process in self._busy:
                if sizes.get(process.id, 0) > self._cap:
                    process.peak_bytes = sizes[process.id]
                    process.reader.set_exception(MemoryError())
            cost = time.thread_time() - started


async def _answer(question: Question, request: Request) -> Outcome:
    try:
        value = request.offers[question.name](*question.arguments)
        return Outcome(await value if inspect.isawaitable(value) else value)
    except Exception as error:
        return Outcome.failed(error)
