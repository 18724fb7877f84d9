"""Anthropic's SDK, with its own loop over tool calls."""

from anthropic import Anthropic, beta_tool
from stories import INSTRUCTIONS, calculate

from agent_r1 import AgentConfig, Task


def agent(task: Task, config: AgentConfig) -> None:
    with Anthropic(base_url=config.base_url, api_key=config.api_key) as client:
        client.beta.messages.tool_runner(
            model=config.model,
            max_tokens=1024,
            system=INSTRUCTIONS,
            messages=task.messages,
            tools=[beta_tool(calculate)],
        ).until_done()
