"""Tools: a BaseTool subclass, or a plain typed function."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from agent_r1.concurrency import call
from agent_r1.errors import ConfigError
from agent_r1.registry import Registry


@dataclass(frozen=True)
class ToolResponse:
    text: str


class ToolError(Exception):
    """Raise it when the model's call is at fault: the model is shown the message. Anything else fails the episode."""


ToolResult = tuple[ToolResponse, float | None, dict[str, Any]]


class BaseTool(ABC):
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema. Arguments are checked against it before `execute` sees them."""

    @abstractmethod
    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        """The response, a reward or None, and metrics. `kwargs` holds the `tools_kwargs` and the task's `row`."""

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class _FunctionTool(BaseTool):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self.name = name
        self.description = inspect.getdoc(function) or ""
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for key, parameter in inspect.signature(function).parameters.items():
            if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"The tool '{name}' needs named, typed parameters, but '{parameter}' is not one.")
            fields[key] = (hints[key], ... if parameter.default is parameter.empty else parameter.default)
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        self.parameters = self._arguments.model_json_schema()
        # Titles only repeat the names, and would cost tokens in every prompt.
        for schema in (self.parameters, *self.parameters["properties"].values()):
            schema.pop("title", None)

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        try:
            arguments = dict(self._arguments.model_validate(args))
        except ValidationError as error:
            raise ToolError(error.errors()[0]["msg"]) from error
        result = await call(self._function, **arguments)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return ToolResponse(text), None, {}


ToolSpec = str | BaseTool | type[BaseTool] | Callable[..., Any]
TOOLS: Registry[Any] = Registry("tool")
register_tool = TOOLS.register
_function_tool: Callable[..., BaseTool] = cache(_FunctionTool)


def make_tool(spec: ToolSpec) -> BaseTool:
    """From a registered name, a `module:object` reference, a tool, its class, or a function."""
    found = TOOLS.resolve(spec) if isinstance(spec, str) else spec
    if isinstance(found, BaseTool):
        return found
    if isinstance(found, type) and issubclass(found, BaseTool):
        return found()
    return _function_tool(found, spec if isinstance(spec, str) and ":" not in spec else found.__name__)
