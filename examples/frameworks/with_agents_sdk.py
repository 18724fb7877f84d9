"""The OpenAI Agents SDK, which speaks the Responses API."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from stories import INSTRUCTIONS, calculate

from agent_r1 import AgentConfig, Task

solver = Agent(name="Solver", instructions=INSTRUCTIONS, tools=[function_tool(calculate)])


async def agent(task: Task, config: AgentConfig) -> None:
    provider = OpenAIProvider(openai_client=config.async_client())
    settings = RunConfig(model_provider=provider, tracing_disabled=True)
    await Runner.run(solver, task.instruction, run_config=settings, max_turns=3)
