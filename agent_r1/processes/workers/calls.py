"""Running an episode's calls of users' code in worker processes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.errors import AgentR1Error, Notify
from agent_r1.processes.concurrency import call, call_on, name_of, own_loop, waiting_for
from agent_r1.processes.watchdog import watching
from agent_r1.processes.workers.members import is_definition, members
from agent_r1.processes.workers.pool import Pool, Process, Request
from agent_r1.processes.workers.shared import NotIsolable, SharedObjects, cannot_be_sent
from agent_r1.processes.workers.wire import Call, NotPicklable, dumps, modules_needed_by
from agent_r1.processes.workers.worker import this_worker
from agent_r1.registry import load_object
from agent_r1.trajectory import Task

WORKERS: ContextVar["Workers | None"] = ContextVar("workers", default=None)
"""The current episode's workers, or None if users' code runs in threads."""
Named = Mapping[str, Any]
OF_THE_TASK = ("ground_truth", "extra_info")
PLAIN = (dict, list, set, tuple)


def start_pool(config: Config, notify: Notify) -> Pool | None:
    """Create the run's worker pool, or None under `isolation=thread`. Workers end with the run, or with the pool."""
    agent = config.actor_rollout_ref.rollout.agent
    if agent.isolation == "thread":
        return None
    modules = list(dict.fromkeys(module for own in by_source(config).values() for module in _modules(own)))
    # Where batches overlap, a group is trained on before its batch has ended.
    shared = SharedObjects(config.trainer.max_staleness > 0) if agent.isolation == "auto" else None
    return Pool(agent, modules, shared)


def _modules(config: Config) -> Iterator[str]:
    """The user's modules that the fork server imports once for all workers."""
    agent, reward = config.actor_rollout_ref.rollout.agent, config.custom_reward_function
    yield from config.imports
    tools = agent.flow_args.get("tools")
    references = [agent.evaluator, agent.group_reward, agent.flow_args.get("env_type")]
    references += [reward.path and f"{reward.path}:{reward.name}", *(tools if isinstance(tools, list) else [tools])]
    for reference in (agent.default_agent_flow, *references):
        if isinstance(reference, str) and (module := reference.rpartition(":")[0]):
            with suppress(AgentR1Error):
                found = load_object(reference)
                if reference in references:
                    yield from (module, *modules_needed_by(found))
                elif isinstance(found, type):
                    # A flow stays in the trainer, but may register the tools of its environment.
                    yield module


@asynccontextmanager
async def supervising(pool: Pool | None) -> AsyncIterator[None]:
    """The context of one batch, with the watchdog on. It raises if results may differ from what threads would give."""
    with watching():
        if pool is None:
            yield
            return
        pool.prepare()
        pool.batches += 1
        is_whole = False
        try:
            yield
            if pool.shared and not pool.shared.checks_every_call:
                await asyncio.gather(*map(asyncio.wrap_future, list(pool.releases)), return_exceptions=True)
                check = Request(Call("the check of shared state", dumps((_check_all, {}), "")))
                await call_on(own_loop("workers"), pool.run_in_unchecked(check))
            is_whole = True
        finally:
            pool.batches -= 1
            if pool.shared and not pool.batches:
                pool.shared.end_batch(checked=is_whole)
        if pool.shared and pool.shared.failure:
            raise pool.shared.failure


@contextmanager
def isolated_in(pool: Pool | None, seed: str) -> Iterator[None]:
    """The context of one episode, in which `call_isolated` uses this pool. Its remote objects are released on exit."""
    workers = Workers(pool, seed) if pool else None
    token = WORKERS.set(workers)
    try:
        yield
    finally:
        WORKERS.reset(token)
        for remote in workers.remote_objects if workers else ():
            remote.release()
    if pool and pool.shared and pool.shared.failure:
        raise pool.shared.failure


async def call_isolated(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a worker if the run has any, and otherwise with `call`. It may change the task's data."""
    if not (workers := WORKERS.get()):
        return await call(function, *args, **kwargs)
    watched = {f"argument {number}": each for number, each in enumerate(args, 1) if not isinstance(each, Task)}
    data: dict[str, Any] = {}
    if shared := workers.shared:
        # Each call has a copy of the plain data in its settings, but not of other objects.
        settings = {name: value for name, value in kwargs.items() if name not in OF_THE_TASK}
        found = dict(members(settings, lambda value: type(value) in PLAIN))
        objects = {name: value for name, value in found.items() if type(value) not in PLAIN}
        shared.hand_over(list(objects.values()))
        for name, value in objects.items():
            (data if shared.is_shared(value) or is_definition(value) else watched)[name] = value
    return await workers.run(name_of(function), partial(function, *args, **kwargs), None, [function], watched, data)


class Workers:
    """An episode's handle on the worker pool.

    Under `auto`, three kinds of object must keep no state. `code` is the user's functions, classes and tool objects,
    and `data` what else episodes share. A worker is sent each once. `watched` are arguments whose changes the caller
    would otherwise see.
    """

    def __init__(self, pool: Pool, seed: str) -> None:
        self.pool, self.shared = pool, pool.shared
        self.remote_objects: list[RemoteObject] = []
        self.seeds = (f"{seed}/worker/{number}" for number in itertools.count())

    async def run(
        self,
        label: str,
        function: Callable[[], Any],
        seconds: float | None = None,
        code: Sequence[Any] = (),
        watched: Named | None = None,
        data: Named | None = None,
    ) -> Any:
        with self.calling(label):
            request = self.request(label, function, code, data or {}, watched, seed=next(self.seeds), seconds=seconds)
            return await call_on(own_loop("workers"), self.pool.run(request))

    def request(
        self, label: str, function: Any, code: Sequence[Any], data: Named, watched: Named | None, **limits: Any
    ) -> Request:
        if not self.shared:
            return Request(Call(label, dumps((function, {}), label), **limits))
        numbers = self.shared.numbers(label, code, data)
        checks: dict[str, Any] = {"shared": list(numbers.values()), "checks_thoroughly": self.shared.checks_every_call}
        return Request(
            Call(label, dumps((function, watched or {}), label, numbers), **limits, **checks), self.shared.offers
        )

    @contextmanager
    def calling(self, label: str) -> Iterator[None]:
        try:
            with waiting_for(label):
                yield
        except (NotIsolable, NotPicklable) as error:
            if not self.shared:
                raise
            if isinstance(error, NotPicklable):
                what = error.what if label in error.what else f"{error.what} of {label}"
                self.shared.failure = self.shared.failure or cannot_be_sent(what, error.cause)
            else:
                self.shared.failure = self.shared.failure or error
            raise self.shared.failure from None


class RemoteObject:
    """An object that has a worker to itself from its first call until `release`. After a kill it is built anew."""

    def __init__(
        self, workers: Workers, build: Callable[[], Any], code: Sequence[Any], data: Named, **offers: Callable[..., Any]
    ) -> None:
        self._workers, self._pool, self._build, self._offers = workers, workers.pool, build, offers
        self._code, self._data = code, data
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self.was_killed = False
        workers.remote_objects.append(self)

    @property
    def is_alive(self) -> bool:
        return self._process is not None and not self._turn.locked()

    async def call(
        self, label: str, use: Callable[[Any], Any], seconds: float | None = None, watched: Named | None = None
    ) -> Any:
        with self._workers.calling(label):
            request = self._request(label, partial(_use, use), watched, seconds=seconds)
            return await call_on(own_loop("workers"), self._call(request, next(self._workers.seeds)))

    def _request(self, label: str, function: Callable[[], Any], watched: Named | None, **limits: Any) -> Request:
        request = self._workers.request(label, function, self._code, self._data, watched, **limits)
        return replace(request, offers={**request.offers, **self._offers, "run": partial(self._run_beside, request)})

    async def _run_beside(self, outer: Request, label: str, pickled: bytes, seconds: float | None) -> Any:
        """Run a call on this object's behalf in another worker, with the same shared objects."""
        inner = replace(outer.call, label=label, pickled=pickled, seed=next(self._workers.seeds), seconds=seconds)
        with self._workers.calling(label):
            return await self._pool.run(replace(outer, call=inner))

    async def _call(self, request: Request, seed: str) -> Any:
        async with self._turn:
            is_built = self._process is not None
            process = self._process = self._process or await self._pool.take(for_episode=True)
            try:
                if not is_built:
                    build = self._request(request.call.label, partial(_keep, self._build), None, seed=seed)
                    await self._pool.run_in(process, build)
                    is_built = True
                return await self._pool.run_in(process, request)
            finally:
                if not (process.is_alive and is_built):
                    self._process, self.was_killed = None, True
                    self._pool.give_back(process, for_episode=True)

    def release(self) -> None:
        """Give the worker back to the pool, without waiting, so that it also works in a cancelled episode."""
        released = asyncio.run_coroutine_threadsafe(self._release(), own_loop("workers"))
        self._pool.releases.add(released)
        released.add_done_callback(self._pool.releases.discard)

    async def _release(self) -> None:
        async with self._turn:
            process, self._process = self._process, None
            if process:
                try:
                    emptying = dumps((partial(_keep, type(None)), {}), "")
                    await self._pool.run_in(process, Request(Call("release", emptying)))
                finally:
                    self._pool.give_back(process, for_episode=True)


def _keep(build: Callable[[], Any]) -> None:
    this_worker().kept = build()


def _use(use: Callable[[Any], Any]) -> Any:
    return use(this_worker().kept)


def _check_all() -> None:
    this_worker().copies.check_all()
