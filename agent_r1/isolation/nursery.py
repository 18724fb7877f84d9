"""The process that workers are forked from. It runs no call itself, so each worker starts clean, in milliseconds."""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

import psutil

from agent_r1.errors import RunError
from agent_r1.isolation.wire import SETTINGS
from agent_r1.isolation.worker import Worker
from agent_r1.registry import load_module

NUMBER = struct.Struct("q")
IMPORT_SECONDS = 600.0
FORK = 0
"""Any other request is the id of a worker to end."""
START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from agent_r1.isolation.nursery import main; main()"


class Nursery:
    """The run's handle on it. `fork` and `end` block."""

    weighing_seconds = 0.1

    def __init__(self, modules: Sequence[str]) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(IMPORT_SECONDS)
        self._lock = threading.Lock()
        arguments = [json.dumps([str(place) for place in sys.path]), str(theirs.fileno()), json.dumps(modules), "early"]
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the run alone.
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", START, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._is_ready = False

    def fork(self) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            return self._request(FORK, [theirs.fileno()]), ours

    def end(self, worker: int) -> int:
        """Kill it with all that it started, and give its exit code."""
        return self._request(worker, [])

    async def sizes(self) -> dict[int, int]:
        """For each worker, its resident bytes, and those that its descendants do not share with it."""
        workers: dict[int, int] = {}
        sizes: dict[int, int] = {}
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    worker = workers[process.pid] = workers.get(process.ppid(), process.pid)
                    size = process.memory_info().rss if worker == process.pid else process.memory_full_info().uss
                    sizes[worker] = sizes.get(worker, 0) + size
        return sizes

    def _request(self, number: int, descriptors: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [NUMBER.pack(number)], descriptors)
                (answer,) = NUMBER.unpack(self._control.recv(NUMBER.size))
            except (OSError, struct.error) as error:
                self.close()
                raise RunError(
                    "The process that starts workers has ended or hangs, perhaps while importing your code. See its "
                    f"output above, or set {SETTINGS}.isolation=thread."
                ) from error
            self._is_ready = True
            return answer

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5 if self._is_ready else 0)
        if self.process.poll() is None:
            _kill_tree(self.process.pid)
            self.process.wait()


def main() -> None:
    control, modules = socket.socket(fileno=int(sys.argv[2])), json.loads(sys.argv[3])
    control.setblocking(True)
    control.set_inheritable(False)
    if sys.argv[4] == "early" and not _import_for_all(modules):
        control.set_inheritable(True)
        os.execv(sys.executable, [*sys.orig_argv[:-1], "late"])
    # Collecting would write to, and so copy, every page that the workers share.
    gc.freeze()
    workers = set()
    try:
        while (request := socket.recv_fds(control, NUMBER.size, 1))[0]:
            (worker,) = NUMBER.unpack(request[0])
            if worker == FORK:
                with socket.socket(fileno=request[1][0]) as connection:
                    if not (answer := os.fork()):
                        control.close()
                        _become_worker(connection, modules)
                workers.add(answer)
            else:
                _kill_tree(worker)
                workers.remove(worker)
                answer = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            control.sendall(NUMBER.pack(answer))
    except ConnectionError:
        pass
    finally:
        # The connection also closes after kill -9, when the run has no chance to stop its workers.
        _kill_tree(*workers)
        for worker in workers:
            os.waitpid(worker, 0)
    os.killpg(0, signal.SIGKILL)


def _import_for_all(modules: list[str]) -> bool:
    """False if that left what a fork would lose or share: threads, open files, connections or children."""
    process = psutil.Process()
    files, threads = process.num_fds(), process.num_threads()
    for module in modules:
        load_module(module)
    children = process.children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    # Of native threads, those of BLAS survive a fork, and those of torch do not.
    has_threads = threading.active_count() > 1 or ("torch" in sys.modules and process.num_threads() > threads)
    return not children and not has_threads and process.num_fds() <= files


def _become_worker(connection: socket.socket, modules: list[str]) -> NoReturn:
    try:
        os.setsid()
        del sys.argv[1:]
        faulthandler.enable()
        connection.set_inheritable(False)
        # A child that a call forks must not keep the connection open after the worker's death.
        os.register_at_fork(after_in_child=lambda: os.close(connection.detach()) if connection.fileno() >= 0 else None)
        for module in modules:
            load_module(module)
        Worker(connection).serve()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill_tree(*leaders: int) -> None:
    """The group has the orphans, and the tree has those that began a group of their own."""
    for leader in leaders:
        descendants = []
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(leader).children(recursive=True)
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(leader, signal.SIGKILL)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
