"""The run's handles on a fork server and on its children."""

import asyncio
import os
import select
import signal
import socket
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

from agent_r1.processes.fork_server import GRACE, KILL, NUMBER


class Child:
    """A process with all its descendants. It is ended when this handle is dropped, or the run's process dies."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid = pid
        self._lifeline = lifeline
        weakref.finalize(self, lifeline.close).atexit = False

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, seconds: float | None = None) -> int | None:
        """Wait for the process and its descendants to end. Returns its exit code, or None after `seconds`."""
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        if not poll.poll(None if seconds is None else 1000 * seconds):
            return None
        with suppress(ConnectionError):
            # The code stays in the socket, for every thread that waits.
            if code := self._lifeline.recv(NUMBER.size, socket.MSG_PEEK):
                return NUMBER.unpack(code)[0]
        # Its fork server has died, and has taken it along.
        return -signal.SIGKILL

    async def ended(self) -> int:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._lifeline, readable.set)
        try:
            while (code := self.poll()) is None:
                await readable.wait()
            return code
        finally:
            loop.remove_reader(self._lifeline)

    def end(self) -> None:
        """Have it killed, after SIGTERM and its time of grace if it has any. This does not wait."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Have it killed at once. This does not wait."""
        with suppress(OSError):
            self._lifeline.send(KILL)


class ForkServer:
    """The client of a process that runs `serve_forks` on the other end of `control`."""

    def __init__(self, control: socket.socket, seconds: float) -> None:
        self._control = control
        self._lock = threading.Lock()
        control.settimeout(seconds)
        weakref.finalize(self, control.close).atexit = False

    def fork(self, descriptors: Sequence[int], grace: float = 0.0) -> Child:
        """Have the server fork a child, and block until it has.

        A server that has ended raises ConnectionError, and one that hangs TimeoutError.
        """
        ours, theirs = socket.socketpair()
        try:
            with theirs, self._lock:
                pid = self._request([theirs.fileno(), *descriptors], grace)
            if pid < 0:
                raise OSError(-pid, os.strerror(-pid))
        except BaseException:
            ours.close()
            raise
        return Child(pid, ours)

    def _request(self, descriptors: list[int], grace: float) -> int:
        try:
            socket.send_fds(self._control, [GRACE.pack(grace)], descriptors)
            if not (answer := self._control.recv(NUMBER.size)):
                raise ConnectionError("The fork server has ended.")
        except BaseException:
            # A late answer would be taken for that to the next request.
            self.close()
            raise
        return NUMBER.unpack(answer)[0]

    def close(self) -> None:
        """Disconnect, which makes the server end its children and then itself."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
