"""Tools: a BaseTool subclass, or a plain typed function."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from agent_r1.errors import ConfigError
from agent_r1.processes.concurrency import call, then
from agent_r1.registry import Registry
from agent_r1.trajectory import Task


@dataclass(frozen=True)
class ToolResponse:
    """What a tool shows the model."""

    text: str
    images: Sequence[Any] = ()
    """Paths, bytes, arrays or Pillow's images, for the text's `<image>` marks, or else to go before it."""


class ToolError(Exception):
    """An error in the model's call, whose message the model is shown. Any other exception fails the episode."""


ToolResult = tuple[ToolResponse, float | None, dict[str, Any]]
"""What a tool's `execute` returns: the response, a reward or None, and metrics."""


class BaseTool(ABC):
    """A tool that gives rewards or keeps state. Any other can be a plain function with typed parameters."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments, which are checked against it before `execute` sees them."""

    @abstractmethod
    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        """Run a call, and return the response, a reward or None, and metrics. `kwargs` has `tools_kwargs` and `row`."""

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class FunctionTool(BaseTool):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self.name = name
        self.stands_alone = _stands_alone(function)
        """Whether it is a top-level function. A method or a closure may share its environment's state."""
        self.description = inspect.getdoc(function) or ""
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        self.task_parameters = [key for key, hint in hints.items() if hint is Task and key != "return"]
        for key, parameter in inspect.signature(function).parameters.items():
            if key in self.task_parameters:
                continue
            if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"The tool '{name}' needs named, typed parameters, but '{parameter}' is not one.")
            fields[key] = (hints[key], ... if parameter.default is parameter.empty else parameter.default)
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        self.parameters = self._arguments.model_json_schema()
        # Titles only repeat the names, and would cost tokens in every prompt.
        for schema in (self.parameters, *self.parameters["properties"].values()):
            schema.pop("title", None)

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        return _as_response(await call(self._function, **self._checked(args, kwargs))), None, {}

    def bound(self, args: dict[str, Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The call, in a form that can be sent to a worker. It gives the response."""
        return partial(_call_for_response, self._function, self._checked(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self._function, self.name)

    def _checked(self, args: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        task = kwargs.get("task")
        if self.task_parameters and task is None:
            # Outside an episode, as in a test of the tool, there is only the row.
            row = kwargs.get("row", {})
            truth = (row.get("reward_model") or {}).get("ground_truth")
            task = Task("", row.get("raw_prompt", []), row.get("data_source") or "default", truth, row)
        try:
            return dict(self._arguments.model_validate(args)) | dict.fromkeys(self.task_parameters, task)
        except ValidationError as error:
            raise ToolError(error.errors()[0]["msg"]) from error


def _stands_alone(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "<locals>" not in function.__qualname__


def _call_for_response(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return then(function(**arguments), _as_response)


def _as_response(result: Any) -> ToolResponse:
    if isinstance(result, ToolResponse):
        return result
    if type(result).__module__.startswith("PIL."):
        return ToolResponse("", [result])
    return ToolResponse(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))


ToolSpec = str | BaseTool | type[BaseTool] | Callable[..., Any]
TOOLS: Registry[Any] = Registry("tool")
register_tool = TOOLS.register
"""`@register_tool(name)` lets `agent.flow_args.tools` list a function or a BaseTool by that name."""
_function_tool: Callable[..., BaseTool] = lru_cache(maxsize=256)(FunctionTool)


def find_tool(spec: ToolSpec) -> Any:
    return TOOLS.resolve(spec) if isinstance(spec, str) else spec


def make_tool(spec: ToolSpec) -> BaseTool:
    """Build a tool from a registered name, a `module:object` reference, a tool, its class, or a function."""
    found = find_tool(spec)
    if isinstance(found, BaseTool):
        return found
    if isinstance(found, type) and issubclass(found, BaseTool):
        return found()
    # A cached method or closure would keep its environment alive.
    build = _function_tool if _stands_alone(found) else FunctionTool
    return build(found, spec if isinstance(spec, str) and ":" not in spec else found.__name__)
