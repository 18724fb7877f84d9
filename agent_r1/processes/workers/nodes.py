"""Workers on the nodes of a Ray cluster. An actor on each holds a fork server, and relays its workers' bytes."""

import asyncio
import itertools
import os
import socket
import sys
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from agent_r1.errors import RunError
from agent_r1.processes.concurrency import own_loop
from agent_r1.processes.workers.worker_server import WorkerServer

T = TypeVar("T")
CHUNK_BYTES = 2**20
CALLS_AT_ONCE = 100_000
"""The `max_concurrency` of a node's actor. Each of its workers keeps one call waiting."""
_connections: list[ExitStack] = []


@contextmanager
def nodes_offered() -> Iterator[None]:
    """A context, within a Ray connection, in which workers may run on the cluster's nodes.

    Their relays end with it: a call after Ray has disconnected would start a new Ray, or abort.
    """
    with ExitStack() as stack:
        _connections.append(stack)
        stack.callback(_connections.pop)
        yield


def servers_on_nodes(modules: Sequence[str]) -> "NodeServers | None":
    if not _connections:
        return None
    servers = NodeServers(modules)
    _connections[-1].callback(servers.close)
    return servers


class NodeAgent:
    """The Ray actor that runs one node's workers. When it ends, its supervisor kills them."""

    def __init__(self, modules: Sequence[str], path: list[str], folder: str) -> None:
        os.chdir(folder)
        sys.path[:] = path
        self._server = WorkerServer(modules)
        self._server.start()
        self._streams: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    async def fork(self) -> int:
        worker, connection = await asyncio.to_thread(self._server.fork)
        self._streams[worker] = await asyncio.open_unix_connection(sock=connection, limit=CHUNK_BYTES)
        return worker

    async def send(self, worker: int, data: bytes) -> None:
        self._streams[worker][1].write(data)

    async def receive(self, worker: int) -> bytes:
        return await self._streams[worker][0].read(CHUNK_BYTES)

    async def end(self, worker: int) -> int:
        code = await asyncio.to_thread(self._server.end, worker)
        self._streams.pop(worker)[1].transport.abort()
        return code

    async def sizes(self) -> dict[int, int]:
        return await self._server.sizes()


@dataclass(eq=False)
class _Node:
    address: str
    cpus: float
    actor: Any
    workers: int = 0
    is_lost: bool = False


class NodeServers:
    """The workers of all nodes, behind the interface of one `WorkerServer`.

    Once it is built, it calls Ray only on an event loop of its own.
    """

    weighing_seconds = 1.0

    def __init__(self, modules: Sequence[str]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves no CPU, since verl's ranks need their slots, and leave most cores idle during sampling.
        agent = ray.remote(num_cpus=0, max_concurrency=CALLS_AT_ONCE)(NodeAgent)
        arguments = list(modules), [str(place) for place in sys.path], os.getcwd()
        self._nodes = []
        for node in ray.nodes():
            if node["Alive"] and (cpus := node["Resources"].get("CPU")):
                placed = agent.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
                self._nodes.append(_Node(node["NodeManagerAddress"], cpus, placed.remote(*arguments)))
        self._workers: dict[int, tuple[_Node, int]] = {}
        self._numbers = itertools.count(1)
        self._relays: set[asyncio.Task[None]] = set()
        self._loop = own_loop("nodes")

    def start(self) -> None:
        """Do nothing: each node's server starts with its actor."""

    def fork(self) -> tuple[int, socket.socket]:
        return self._wait_for(self._fork())

    def end(self, worker: int) -> int:
        return self._wait_for(self._end(worker))

    async def sizes(self) -> dict[int, int]:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._sizes(), self._loop))

    def close(self) -> None:
        self._wait_for(self._close())

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _fork(self) -> tuple[int, socket.socket]:
        # Once all are lost, asking one gives the error that says so.
        node = min(self._nodes, key=lambda node: (node.is_lost, node.workers / node.cpus))
        process, number = await self._ask(node, "fork"), next(self._numbers)
        node.workers += 1
        self._workers[number] = node, process
        ours, theirs = socket.socketpair()
        relay = asyncio.create_task(self._relay(node, process, ours))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        return number, theirs

    async def _end(self, worker: int) -> int:
        node, process = self._workers.pop(worker)
        node.workers -= 1
        return await self._ask(node, "end", process)

    async def _sizes(self) -> dict[int, int]:
        answers = await asyncio.gather(*(self._ask(node, "sizes") for node in self._nodes), return_exceptions=True)
        found = {node: answer for node, answer in zip(self._nodes, answers, strict=True) if isinstance(answer, dict)}
        return {number: found.get(node, {}).get(process, 0) for number, (node, process) in self._workers.items()}

    async def _relay(self, node: _Node, process: int, connection: socket.socket) -> None:
        """Relay bytes between a local socket and a node's worker.

        After any failure it hangs up. The pool then ends the worker, and learns the cause from that.
        """
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=CHUNK_BYTES)

        async def send() -> None:
            with suppress(RunError, ConnectionError):
                while data := await reader.read(CHUNK_BYTES):
                    await self._ask(node, "send", process, data)

        sending = asyncio.create_task(send())
        with suppress(RunError, ConnectionError):
            while data := await self._ask(node, "receive", process):
                writer.write(data)
        writer.close()
        await sending

    async def _ask(self, node: _Node, method: str, *arguments: Any) -> Any:
        from ray.exceptions import RayError, RayTaskError

        if node.actor is None:
            raise RunError("The run has left its Ray cluster, so it has no workers.")
        try:
            return await getattr(node.actor, method).remote(*arguments)
        except RayTaskError as error:
            raise RunError(f"On the node {node.address}: {error.cause}") from None
        except RayError as error:
            node.is_lost = True
            raise RunError(f"The workers of the node {node.address} are lost, or could not start: {error}") from None

    async def _close(self) -> None:
        import ray

        for node in self._nodes:
            ray.kill(node.actor)
            node.actor = None
        await asyncio.gather(*self._relays)
