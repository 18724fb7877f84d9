"""The tools `python` and `shell`, which run in the episode's sandbox."""

from typing import Any

from agent_r1.flow.tools import BaseTool, ToolResponse, ToolResult
from agent_r1.processes.concurrency import call


class SandboxTool(BaseTool):
    """A tool that is the `Sandbox` method of its name. The sandbox's limits take the place of `tool_timeout`."""

    stays_in_trainer = True

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        (text,) = args.values()
        result = await call(getattr(kwargs["sandbox"], self.name), text)
        return ToolResponse(result.observation()), None, {"sandbox_limit": 1.0} if result.limit else {}


def _one_text(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name], "maxProperties": 1}


class Python(SandboxTool):
    name = "python"
    description = "Run a Python program and show what it prints. Files last between calls, and variables do not."
    parameters = _one_text("code")


class Shell(SandboxTool):
    name = "shell"
    description = "Run a bash command in the working folder and show its output. There is no network."
    parameters = _one_text("command")


BUILT_IN = {"python": Python, "shell": Shell}
"""These are not registered, so users may take their names, and no flow offers them unasked."""
