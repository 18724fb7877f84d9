"""pydantic-ai, with its model for the Responses API."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from stories import INSTRUCTIONS, calculate

from agent_r1 import AgentConfig, Task

solver = Agent(instructions=INSTRUCTIONS, tools=[calculate])


async def agent(task: Task, config: AgentConfig) -> None:
    provider = OpenAIProvider(base_url=config.base_url, api_key=config.api_key)
    await solver.run(task.instruction, model=OpenAIResponsesModel("gpt-5", provider=provider))
