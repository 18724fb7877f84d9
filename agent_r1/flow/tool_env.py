"""The environment in which a model calls tools until it answers."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from agent_r1.chat import hermes
from agent_r1.chat.format import EXAMPLE_CALL
from agent_r1.chat.reply import read_reply
from agent_r1.chat.tagged_calls import typed_call
from agent_r1.config.secrets import hide_known
from agent_r1.content import Images, unmarked, with_images, with_marks
from agent_r1.data.attachments import SANDBOX_FILES
from agent_r1.errors import ConfigError, suggest
from agent_r1.flow.copies import CURRENT_TASK, copy_task
from agent_r1.flow.environment import Action, AgentEnv, Observation, Transition, register_env
from agent_r1.flow.isolated import ToolCaller
from agent_r1.flow.sandbox_tools import BUILT_IN, SandboxTool
from agent_r1.flow.tools import TOOLS, BaseTool, FunctionTool, ToolError, ToolSpec, find_tool, make_tool
from agent_r1.processes.concurrency import call as call_function
from agent_r1.processes.sandbox.sandbox import Sandbox
from agent_r1.processes.workers.wire import Overrun
from agent_r1.trajectory import CORRECTNESS_KEYS, Message, Task, Termination

Outcome = tuple[str, float]
MAX_COMPLAINT_CHARACTERS = 300
SHORT_CALL = re.compile(r"^ *(\w+)\[(.*)\] *$", re.MULTILINE)
SAID_OF_A_CALL = {key for keys in CORRECTNESS_KEYS for key in keys} - {"acc"}


@register_env("tool")
class ToolEnv(AgentEnv):
    """Lets the model call tools until it gives a reply without a call, which is the only one that is scored."""

    task_row: dict[str, Any]
    """The task's row, as `reset` was given it."""
    tool_metrics: dict[str, Any]
    """The episode's counts of calls and errors, and what its tools have reported."""
    results_if_malformed: str
    """The last reply's tool results if a call was malformed, else empty. It is for prompts without a history."""
    last_reply: str | None = None
    """The text of the reply that `step` was last given."""
    sandbox: Sandbox | None = None
    """The episode's sandbox, if `python` or `shell` is among the tools."""
    _episode_task: Task | None = None
    """The episode's task in a worker process, where CURRENT_TASK is not set."""
    _task_copy: Task | None = None

    def __init__(
        self,
        tools: Sequence[ToolSpec],
        tools_kwargs: dict[str, Any] | None = None,
        tool_format: Literal["hermes"] = "hermes",
        tool_timeout: float = 30.0,
        on_timeout: Literal["fail", "observe"] = "fail",
        max_parallel_calls: int = 8,
        history_window: int | None = None,
        short_calls: Mapping[str, str] | None = None,
        sandbox: Mapping[str, Any] | None = None,
    ) -> None:
        if tool_format != "hermes" or on_timeout not in ("fail", "observe"):
            raise ConfigError(
                "on_timeout must be 'fail' or 'observe', and tool_format can only be 'hermes': the format of calls "
                "follows actor_rollout_ref.model.tool_format."
            )
        if tool_timeout <= 0 or max_parallel_calls < 1 or (history_window is not None and history_window < 1):
            raise ConfigError("tool_timeout, max_parallel_calls and history_window must be positive.")
        named = [tools] if isinstance(tools, str) else tools
        specs = [BUILT_IN.get(each, each) if isinstance(each, str) and each not in TOOLS else each for each in named]
        self._tools = {tool.name: tool for tool in map(make_tool, specs)}
        if len(self._tools) < len(specs):
            raise ConfigError(f"Two of the tools {list(named)} have the same name. Rename one.")
        self._short_calls = {verb: (name, self._sole_parameter(name)) for verb, name in (short_calls or {}).items()}
        self.tool_schemas = None if short_calls else [tool.schema for tool in self._tools.values()]
        self._tools_kwargs = tools_kwargs or {}
        self._timeout = tool_timeout
        self._on_timeout = on_timeout
        self._max_calls = max_parallel_calls
        self._window = history_window
        objects = {
            name: find_tool(spec)
            for (name, tool), spec in zip(self._tools.items(), specs, strict=True)
            if not isinstance(tool, FunctionTool)
        }
        self._caller = ToolCaller(tool_timeout, objects, may_leave=not self.stays_in_trainer)
        self._sandbox_settings, self._sandbox_turn = dict(sandbox or {}), asyncio.Lock()
        self._has_sandbox = any(isinstance(tool, SandboxTool) for tool in self._tools.values())
        if self._has_sandbox:
            self.sandbox = Sandbox(**self._sandbox_settings)

    def _sole_parameter(self, name: str) -> str:
        if name not in self._tools:
            raise ConfigError(f"short_calls names the tool '{name}'. {suggest(name, self._tools)}")
        schema = self._tools[name].parameters
        if len(needed := schema.get("required") or list(schema.get("properties", ()))) != 1:
            raise ConfigError(
                f"A short call has one argument, but the tool {name} needs {len(needed)}. Call it in JSON."
            )
        return needed[0]

    async def reset(self, **row: Any) -> Observation:
        self.task_row, self._task_copy, self.last_reply = row, None, None
        self._turns: list[list[Message]] = []
        self._images: Images = {}
        if self._has_sandbox:
            self.sandbox = Sandbox(row.get(SANDBOX_FILES), **self._sandbox_settings)
        self.tool_metrics = dict.fromkeys(("tool_calls", "malformed_tool_calls", "tool_errors", "tool_timeouts"), 0)
        self.tool_metrics |= {"sandbox_limit": 0} if self._has_sandbox else {}
        return Observation(messages=row["raw_prompt"])

    async def step(self, action: Action) -> Transition:
        self.last_reply, reply = action.text, read_reply(action.text)
        calls = reply.calls or self._short_calls_in(reply.content)
        if action.truncated:
            # A call that the length limit cut off is not the model's syntax error, and not an answer either.
            return (
                None,
                0.0 if calls else None,
                True,
                {**self.tool_metrics, "termination": Termination.RESPONSE_TOO_LONG},
            )
        if not calls:
            return None, None, True, dict(self.tool_metrics)
        malformed_before = self.tool_metrics["malformed_tool_calls"]
        outcomes = await self._run_all(calls)
        texts = [hide_known(text) for text, _ in outcomes]
        results = hermes.format_results(texts)
        self.results_if_malformed = results if self.tool_metrics["malformed_tool_calls"] > malformed_before else ""
        if self._short_calls:
            results = "\n".join(texts)
            self._turns.append([{"role": "assistant", "content": reply}, {"role": "user", "content": results}])
        else:
            self._turns.append(reply.with_results(texts))
        shown = self._turns[-self._window :] if self._window else self._turns
        observation = Observation(
            messages=[*self.task_row["raw_prompt"], *unmarked([*chain(*shown)], self._images)], anchor=results
        )
        return observation, sum(reward for _, reward in outcomes), False, self.tool_metrics | {"tool_results": texts}

    async def close(self) -> None:
        self._caller.release()
        if self._has_sandbox and self.sandbox:
            await call_function(self.sandbox.close)

    def _short_calls_in(self, text: str) -> list[hermes.Call]:
        """The calls written as lines such as `search[words]`, which cost a few tokens where JSON costs thirty."""
        lines = [line for line in SHORT_CALL.findall(text) if line[0] in self._short_calls] if self._short_calls else []
        found = [(*self._short_calls[verb], argument) for verb, argument in lines[: hermes.MAX_CALLS]]
        return [self._short_call(*each) for each in found]

    def _short_call(self, name: str, parameter: str, argument: str) -> hermes.Call:
        return typed_call(name, {parameter: argument}, [self._tools[name].schema], guesses=False)

    async def _run_all(self, calls: Sequence[hermes.Call]) -> list[Outcome]:
        self.tool_metrics["tool_calls"] += len(calls)
        running = [asyncio.ensure_future(self._run(call)) for call in calls[: self._max_calls]]
        try:
            outcomes = list(await asyncio.gather(*running))
        finally:
            for task in running:
                task.cancel()
        if len(calls) > self._max_calls:
            outcomes.append(self._malformed(f"only the first {self._max_calls} calls of a reply are run"))
        return outcomes

    async def _run(self, call: hermes.Call) -> Outcome:
        if isinstance(call, hermes.MalformedCall):
            example = self.write_call(*EXAMPLE_CALL)
            return self._malformed(
                f"{call.problem}; write {hermes.EXAMPLE if example == hermes.write_call(*EXAMPLE_CALL) else example}"
            )
        tool = self._tools.get(call.name)
        if tool is None:
            return self._malformed(f"there is no tool {call.name!r:.60}; the tools are {', '.join(self._tools)}")
        if problem := best_match(Draft202012Validator(tool.parameters).iter_errors(call.arguments)):
            return self._malformed(f"wrong arguments for {tool.name}: {problem.message}")
        return await self._execute(tool, call.arguments)

    async def _execute(self, tool: BaseTool, arguments: dict[str, Any]) -> Outcome:
        if isinstance(tool, SandboxTool):
            # A reply's calls run in its order, as they share files.
            async with self._sandbox_turn:
                response, _, info = await tool.execute(arguments, sandbox=self.sandbox)
            self.tool_metrics |= info
            return response.text, 0.0
        kwargs = {"row": self.task_row, **self._tools_kwargs}
        if isinstance(tool, FunctionTool) and tool.task_parameters:
            kwargs["task"] = self._task()
        try:
            response, reward, info = await self._caller.execute(tool, arguments, kwargs)
        except ToolError as error:
            self.tool_metrics["tool_errors"] += 1
            return f"Error: {error}", 0.0
        except Overrun as error:
            is_late = isinstance(error, TimeoutError)
            if self._on_timeout == "fail":
                kind, remedy = (TimeoutError, "tool_timeout") if is_late else (MemoryError, "that limit")
                raise kind(f"{error}. Raise {remedy}, or set on_timeout=observe.") from None
            self.tool_metrics["tool_timeouts" if is_late else "tool_errors"] += 1
            problem = f"gave no answer within {self._timeout:g} s" if is_late else "ran out of memory"
            return f"Error: the tool {tool.name} {problem}.", 0.0
        # A tool's `success` is that of its call, and must not pass for the episode's.
        self.tool_metrics |= {f"tool_{key}" if key in SAID_OF_A_CALL else key: value for key, value in info.items()}
        text = response.text
        if len(getattr(response, "images", ())):
            (shown,) = with_images([{"role": "user", "content": text}], response.images)
            text = with_marks(shown["content"], self._images)
        return text, 0.0 if reward is None else reward

    def _task(self) -> Task | None:
        if self._task_copy is None and (task := self._episode_task or CURRENT_TASK.get()):
            self._task_copy = copy_task(task)
        return self._task_copy

    def _malformed(self, problem: str) -> Outcome:
        self.tool_metrics["malformed_tool_calls"] += 1
        return f"Error: {problem[:MAX_COMPLAINT_CHARACTERS]}.", 0.0
