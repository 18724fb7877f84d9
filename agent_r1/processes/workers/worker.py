"""A worker: it runs one call at a time, on its main thread, as a script would."""

import asyncio
import inspect
import pickle
import resource
import signal
import socket
import sys
from functools import cached_property
from typing import Any, TypeVar

from agent_r1.processes.seeding import seed_globals
from agent_r1.processes.tree import has_zombies
from agent_r1.processes.workers.shared import Copies, adopt_surroundings
from agent_r1.processes.workers.wire import LENGTH, Call, Limit, Outcome, Question, frame, loads

T = TypeVar("T")
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Worker:
    current: "Worker | None" = None
    """This process's worker, or None outside a worker's process."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self.kept: Any = None
        """The environment or tool that lives here for an episode."""
        self.copies = Copies(self.ask)
        self.checks_state = False

    def serve(self) -> None:
        Worker.current = self
        while data := self._receive():
            try:
                outcome = Outcome(self._run(*pickle.loads(data)))
            except BaseException as error:
                outcome = Outcome.failed(error)
            outcome.has_zombies = has_zombies()
            if self.kept is None:
                # An alarm that one call left set must not go off in another episode's.
                signal.alarm(0)
            outcome.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
            outcome.is_checked = self.copies.are_checked
            try:
                self.tell(outcome)
            except Exception as error:
                self.tell(Outcome.failed(error))

    def _run(self, path: list[str], surroundings: tuple[dict[str, str], str] | None, call: Call) -> Any:
        sys.path += [place for place in path if place not in sys.path]
        self.checks_state = call.shared is not None
        if surroundings:
            adopt_surroundings(*surroundings)
        function, watched = loads(call.pickled, call.label, self.copies.load(call.label, call.shared or ()))
        self.copies.watch(watched)
        if call.seed is not None:
            # Or the draws would depend on which worker took the call, and every fork would repeat numpy's.
            seed_globals(call.seed)
        # Only now, so that a tool's time does not include importing it.
        self.tell(Limit(call.seconds))
        try:
            result = function()
            return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result
        finally:
            if self.checks_state:
                if call.seconds is not None:
                    self.tell(Limit())
                self.copies.check_call(call.label, call.checks_thoroughly)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of all this worker's calls, since users' clients belong to the loop that first used them."""
        return asyncio.new_event_loop()

    def tell(self, message: Outcome | Limit | Question) -> None:
        self._connection.sendall(frame(message, "the result"))

    def ask(self, name: str, *arguments: Any) -> Any:
        self.tell(Question(name, arguments))
        return pickle.loads(self._receive()).result()

    def _receive(self) -> bytes:
        header = self._incoming.read(LENGTH.size)
        return header and self._incoming.read(LENGTH.unpack(header)[0])


def this_worker() -> Worker:
    assert Worker.current is not None
    return Worker.current


def built_once(name: str, built: T) -> T:
    """Mark an object that a worker builds for all its calls, so that it is held to keep no state either."""
    if this_worker().checks_state:
        this_worker().copies.keep(name, built)
    return built
