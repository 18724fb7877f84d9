"""Environments and tools in worker processes."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

from agent_r1.errors import RunError
from agent_r1.flow.environment import Action, AgentEnv, Observation, Transition
from agent_r1.flow.tools import TOOLS, BaseTool, FunctionTool, ToolResult, ToolSpec, find_tool, make_tool
from agent_r1.processes.concurrency import call, deadline, name_of, then
from agent_r1.processes.workers.calls import WORKERS, RemoteObject, Workers
from agent_r1.processes.workers.members import is_definition, members
from agent_r1.processes.workers.shared import SharedObjects, keeps_state
from agent_r1.processes.workers.wire import Limit, OutOfTime, dumps
from agent_r1.processes.workers.worker import Worker, this_worker
from agent_r1.trajectory import Task

GRACE_SECONDS = 1.0


class EnvInWorker(AgentEnv):
    def __init__(self, workers: Workers, kind: type[AgentEnv], build: Callable[[], AgentEnv]) -> None:
        self._name, self._shared = name_of(kind), workers.shared
        self._code: list[Any] = [kind]
        self._data: dict[str, Any] = {}
        has_tools = any(base.__module__ == "agent_r1.flow.tool_env" for base in kind.__mro__)
        maker = build
        while isinstance(maker, partial) and maker.func is not kind:
            maker = maker.args[0]
        # Otherwise it gives what a flow's own make_env has made.
        self._made = None if isinstance(maker, partial) else maker()
        self._given: dict[str, Any] = maker.keywords if isinstance(maker, partial) else {self._name: self._made}
        if has_tools and self._made is None and (named := self._given.get("tools")):
            # A worker could not look up the objects that train() was given.
            specs = [named] if isinstance(named, str) else named
            self._given["tools"] = [
                find_tool(each) if isinstance(each, str) and ":" in each else each for each in specs
            ]
            self._code += [tool for tool in self._given["tools"] if isinstance(tool, BaseTool)]
        if self._shared:
            self._shared.hand_over([value for _, value in members(self._given, lambda value: True)])
            if has_tools:
                # It may name any of them, and a worker has not run the script that registered them.
                registered = {name: tool for name in TOOLS.names() if not _stays(tool := TOOLS.get(name))}
                self._code += registered.values()
                build = partial(_build_with_tools, registered, build)
        self._remote = RemoteObject(
            workers, build, self._code, self._data, write_call=lambda *call: self.write_call(*call)
        )

    async def reset(self, **row: Any) -> Observation:
        if shared := self._shared:
            # The other episodes of the batch build their environments meanwhile.
            await asyncio.sleep(0)
            for name, value in members(self._given, lambda value: not shared.is_shared(value)):
                if is_definition(value):
                    self._code.append(value)
                elif shared.is_shared(value):
                    self._data[name] = value
        await self._remote.call(f"{self._name}.__init__", partial(_equip, self.rng))
        if shared and self._made is not None and not shared.is_shared(self._made):
            _refuse_further_use(self._made, shared)
        return await self._call("reset", **row)

    async def step(self, action: Action) -> Transition:
        if self._remote.was_killed:
            raise RunError(f"The worker process of {self._name} was killed, so its episode cannot go on.")
        return await self._call("step", action)

    async def _reward_if_cut_short(self) -> float | None:
        return await self._remote.call(self._name, methodcaller("_reward_if_cut_short"))

    async def close(self) -> None:
        try:
            if self._remote.is_alive:
                await self._remote.call(f"{self._name}.close", methodcaller("close"))
        finally:
            self._remote.release()

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        result = await self._remote.call(f"{self._name}.{method}", partial(_call_method, method, args, kwargs))
        self.tool_schemas = result[1]
        return result[0]


def _build_with_tools(tools: dict[str, Any], build: Callable[[], AgentEnv]) -> AgentEnv:
    TOOLS._entries.update(tools)
    return build()


def _refuse_further_use(env: AgentEnv, shared: SharedObjects) -> None:
    """Make reads of this copy of an environment raise: its steps run in a worker, so its state would be stale."""
    kind = type(env)

    def read(self: AgentEnv, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        shared.failure = keeps_state(f"The flow reads `{name_of(kind)}.{name}` of an environment that is in a worker")
        raise shared.failure

    env.__class__ = type(kind.__name__, (kind,), {"__getattribute__": read, "__slots__": ()})


def _equip(rng: Any, env: AgentEnv) -> None:
    env.rng, env.write_call = rng, partial(this_worker().ask, "write_call")


def _call_method(method: str, args: Any, kwargs: Any, env: AgentEnv) -> Any:
    return then(getattr(env, method)(*args, **kwargs), lambda result: (result, env.tool_schemas))


class ToolCaller:
    """Runs one episode's tool calls under their timeout, in this process or in a worker."""

    def __init__(self, seconds: float, objects: dict[str, ToolSpec], may_leave: bool) -> None:
        self._seconds, self._may_leave = seconds, may_leave
        self._objects = {name: each for name, each in objects.items() if not _stays(each)}
        self._limit = None if seconds == math.inf else seconds
        self._home: RemoteObject | None = None

    async def execute(self, tool: BaseTool, arguments: dict[str, Any], kwargs: dict[str, Any]) -> ToolResult:
        label, workers = f"the tool {tool.name}", WORKERS.get() if self._may_leave and not _stays(tool) else None
        if isinstance(tool, FunctionTool) and (workers or (Worker.current and tool.stands_alone)):
            function = tool.bound(arguments, kwargs)
            code, checked = function.args  # type: ignore[attr-defined]
            watched = {name: value for name, value in checked.items() if isinstance(value, Task)}
            if workers:
                return await workers.run(label, function, self._limit, [code], watched), None, {}
            pickled = dumps((function, watched | {tool.name: code} if this_worker().checks_state else {}), label)
            return this_worker().ask("run", label, pickled, self._limit), None, {}
        execute = partial(tool.execute, arguments, **kwargs)
        if workers:
            # One worker for them all: episodes that each waited for a second one could wait for ever.
            build, code = partial(_build_all, self._objects), list(self._objects.values())
            self._home = self._home or RemoteObject(workers, build, code, {})
            use = partial(_execute_kept, tool.name, arguments, kwargs)
            return await self._home.call(label, use, self._limit, kwargs)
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


def _stays(tool: ToolSpec) -> bool:
    return getattr(tool, "stays_in_trainer", False)


def _build_all(objects: dict[str, ToolSpec]) -> dict[str, BaseTool]:
    return {name: make_tool(spec) for name, spec in objects.items()}


def _execute_kept(name: str, arguments: dict[str, Any], kwargs: dict[str, Any], tools: dict[str, BaseTool]) -> Any:
    return tools[name].execute(arguments, **kwargs)
