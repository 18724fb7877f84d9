"""An episode's way to the workers."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from agent_r1.concurrency import call, call_on, name_of, own_loop, waiting_for
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.errors import Notify
from agent_r1.isolation.pool import Pool, Process, Request
from agent_r1.isolation.wire import dumps
from agent_r1.isolation.worker import this_worker
from agent_r1.processes.watchdog import watching

WORKERS: ContextVar["Workers | None"] = ContextVar("workers", default=None)
"""Those of the current episode, or None under threads."""


def start_pool(config: Config, notify: Notify) -> Pool | None:
    agent = config.actor_rollout_ref.rollout.agent
    if agent.isolation == "thread":
        return None
    return Pool(agent, list(dict.fromkeys(module for own in by_source(config).values() for module in _modules(own))))


def _modules(config: Config) -> list[str]:
    agent = config.actor_rollout_ref.rollout.agent
    references = [agent.default_agent_flow, agent.evaluator, agent.group_reward, agent.flow_args.get("env_type")]
    named = [each.rpartition(":")[0] for each in references if isinstance(each, str)]
    return [module for module in (*config.imports, config.custom_reward_function.path, *named) if module]


@asynccontextmanager
async def supervising(pool: Pool | None) -> AsyncIterator[None]:
    """For the length of one batch."""
    with watching():
        yield


@contextmanager
def isolated_in(pool: Pool | None, seed: str) -> Iterator[None]:
    """For the length of one episode."""
    workers = Workers(pool, seed) if pool else None
    token = WORKERS.set(workers)
    try:
        yield
    finally:
        WORKERS.reset(token)
        for resident in workers.residents if workers else ():
            resident.release()


async def call_isolated(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In a worker if the run has any, and otherwise as `call`."""
    if workers := WORKERS.get():
        return await workers.run(name_of(function), partial(function, *args, **kwargs))
    return await call(function, *args, **kwargs)


class Workers:
    def __init__(self, pool: Pool, seed: str) -> None:
        self.pool = pool
        self.residents: list[Resident] = []
        self.seeds = (f"{seed}/worker/{number}" for number in itertools.count())

    async def run(self, label: str, function: Callable[[], Any], seconds: float | None = None) -> Any:
        return await self.run_pickled(label, dumps(function, label), seconds)

    async def run_pickled(self, label: str, pickled: bytes, seconds: float | None) -> Any:
        return await _on_pools_loop(label, self.pool.run(Request(label, pickled, next(self.seeds), seconds)))


class Resident:
    """An object that has a worker to itself from its first call until `release`. After a kill it is built anew."""

    def __init__(self, workers: Workers, build: Callable[[], Any], **offers: Callable[..., Any]) -> None:
        self._pool, self._seeds, self._build = workers.pool, workers.seeds, build
        self._offers = {"run": workers.run_pickled, **offers}
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self.was_killed = False
        workers.residents.append(self)

    @property
    def is_alive(self) -> bool:
        return self._process is not None and not self._turn.locked()

    async def call(self, label: str, use: Callable[[Any], Any], seconds: float | None = None) -> Any:
        request = Request(label, dumps(partial(_use, use), label), None, seconds, self._offers)
        return await _on_pools_loop(label, self._call(request, next(self._seeds)))

    async def _call(self, request: Request, seed: str) -> Any:
        async with self._turn:
            is_built = self._process is not None
            process = self._process = self._process or await self._pool.take(for_episode=True)
            try:
                if not is_built:
                    build = dumps(partial(_keep, self._build), request.label)
                    await self._pool.run_in(process, Request(request.label, build, seed, None, self._offers))
                    is_built = True
                return await self._pool.run_in(process, request)
            finally:
                if not (process.is_alive and is_built):
                    self._process, self.was_killed = None, True
                    self._pool.give_back(process, for_episode=True)

    def release(self) -> None:
        """It does not wait, so that it also works in an episode that is being cancelled."""
        asyncio.run_coroutine_threadsafe(self._release(), own_loop("workers"))

    async def _release(self) -> None:
        async with self._turn:
            process, self._process = self._process, None
            if process:
                try:
                    await self._pool.run_in(process, Request("release", dumps(partial(_keep, type(None)), ""), None))
                finally:
                    self._pool.give_back(process, for_episode=True)


async def _on_pools_loop(label: str, work: Coroutine[Any, Any, Any]) -> Any:
    with waiting_for(label):
        return await call_on(own_loop("workers"), work)


def _keep(build: Callable[[], Any]) -> None:
    this_worker().kept = build()


def _use(use: Callable[[Any], Any]) -> Any:
    return use(this_worker().kept)
