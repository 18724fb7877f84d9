"""Environments and tools under `agent.isolation=process`."""

import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

from agent_r1.concurrency import call, deadline, name_of, then
from agent_r1.env.base import Action, AgentEnv, Observation, Transition
from agent_r1.env.tools import BaseTool, FunctionTool, ToolResponse, ToolResult, ToolSpec, make_tool
from agent_r1.errors import RunError
from agent_r1.isolation.calls import WORKERS, Resident, Workers
from agent_r1.isolation.wire import Limit, OutOfTime, dumps
from agent_r1.isolation.worker import Worker, this_worker

GRACE_SECONDS = 1.0


class EnvInWorker(AgentEnv):
    def __init__(self, workers: Workers, kind: type[AgentEnv], build: Callable[[], AgentEnv]) -> None:
        self._name = name_of(kind)
        self._resident = Resident(workers, build, write_call=lambda *call: self.write_call(*call))

    async def reset(self, **row: Any) -> Observation:
        await self._resident.call(f"{self._name}.__init__", partial(_equip, self.rng))
        return await self._call("reset", **row)

    async def step(self, action: Action) -> Transition:
        if self._resident.was_killed:
            raise RunError(f"The worker process of {self._name} was killed, so its episode cannot go on.")
        return await self._call("step", action)

    async def _reward_if_cut_short(self) -> float:
        return await self._resident.call(self._name, methodcaller("_reward_if_cut_short"))

    async def close(self) -> None:
        try:
            if self._resident.is_alive:
                await self._resident.call(f"{self._name}.close", methodcaller("close"))
        finally:
            self._resident.release()

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        result = await self._resident.call(f"{self._name}.{method}", partial(_call_method, method, args, kwargs))
        self.tool_schemas = result[1]
        return result[0]


def _equip(rng: Any, env: AgentEnv) -> None:
    env.rng, env.write_call = rng, partial(this_worker().ask, "write_call")


def _call_method(method: str, args: Any, kwargs: Any, env: AgentEnv) -> Any:
    return then(getattr(env, method)(*args, **kwargs), lambda result: (result, env.tool_schemas))


class ToolCaller:
    """Runs one episode's tools within their time, wherever the episode has them run."""

    def __init__(self, seconds: float, objects: dict[str, ToolSpec], may_leave: bool) -> None:
        self._seconds, self._objects, self._may_leave = seconds, objects, may_leave
        self._limit = None if seconds == math.inf else seconds
        self._home: Resident | None = None

    async def execute(self, tool: BaseTool, arguments: dict[str, Any], kwargs: dict[str, Any]) -> ToolResult:
        label, workers = f"the tool {tool.name}", WORKERS.get() if self._may_leave else None
        if isinstance(tool, FunctionTool) and (workers or (Worker.current and tool.stands_alone)):
            function = tool.bound(arguments, kwargs)
            if workers:
                return ToolResponse(await workers.run(label, function, self._limit)), None, {}
            return ToolResponse(this_worker().ask("run", label, dumps(function, label), self._limit)), None, {}
        execute = partial(tool.execute, arguments, **kwargs)
        if workers:
            # One worker for them all: episodes that each waited for a second one could wait for ever.
            self._home = self._home or Resident(workers, partial(_build_all, self._objects))
            return await self._home.call(label, partial(_execute_kept, tool.name, arguments, kwargs), self._limit)
        if not Worker.current:
            return await self._here(label, execute)
        this_worker().tell(Limit(self._limit and self._limit + GRACE_SECONDS, label))
        try:
            return await self._here(label, execute)
        finally:
            this_worker().tell(Limit())

    async def _here(self, label: str, execute: Callable[[], Any]) -> ToolResult:
        try:
            async with deadline(self._seconds) as limit:
                return await call(execute)
        except TimeoutError:
            if not limit.has_passed:
                raise
            blocked = f", and blocked all episodes for {limit.held:.1f} s" if limit.held > self._seconds / 2 else ""
            raise OutOfTime(f"{label} gave no answer within {self._seconds:g} s{blocked}") from None

    def release(self) -> None:
        if self._home:
            self._home.release()


def _build_all(objects: dict[str, ToolSpec]) -> dict[str, BaseTool]:
    return {name: make_tool(spec) for name, spec in objects.items()}


def _execute_kept(name: str, arguments: dict[str, Any], kwargs: dict[str, Any], tools: dict[str, BaseTool]) -> Any:
    return tools[name].execute(arguments, **kwargs)
