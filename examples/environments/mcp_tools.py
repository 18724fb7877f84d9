"""Tools from a local MCP server. Needs `pip install 'mcp>=2'`."""

import asyncio
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters, Tool, stdio_client

from agent_r1 import BaseTool, ToolError, ToolResponse, train

SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
TASKS = [{"question": f"How many boxes are on shelf {shelf}?", "answer": shelf * 37 % 101} for shelf in range(1, 101)]


class McpTool(BaseTool):
    # It only talks to the server, over a connection that no worker process could share.
    stays_in_trainer = True

    def __init__(self, tool: Tool, client: Client, portal: BlockingPortal) -> None:
        self.name, self.description, self.parameters = tool.name, tool.description or "", tool.input_schema
        self._client, self._portal = client, portal

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> tuple[ToolResponse, None, dict[str, Any]]:
        result = await asyncio.wrap_future(self._portal.start_task_soon(self._client.call_tool, self.name, args))
        text = "\n".join(part.text for part in result.content if part.type == "text")
        if result.is_error:
            raise ToolError(text)
        return ToolResponse(text), None, {}


@contextmanager
def tools_of(server: StdioServerParameters) -> Iterator[list[McpTool]]:
    """The connection has an event loop of its own, which outlasts each of the run's batches."""
    # A notebook replaces sys.stderr with an object that the server's process cannot write to.
    transport = stdio_client(server, errlog=sys.__stderr__)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(transport)) as client:
        yield [McpTool(tool, client, portal) for tool in portal.call(client.list_tools).tools]


def last_number(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    return float(re.findall(r"[0-9]+", solution_str)[-1:] == [str(ground_truth)])


def main(settings: dict[str, Any]) -> Path:
    with tools_of(SERVER) as tools:
        return train(settings, tasks=TASKS, tools=tools, reward=last_number)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 4, "max_prompt_length": 1024, "max_response_length": 48}})
