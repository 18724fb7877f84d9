"""LangChain's agent, which is a LangGraph graph."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from stories import INSTRUCTIONS, calculate

from agent_r1 import AgentConfig, Task


def agent(task: Task, config: AgentConfig) -> None:
    model = ChatOpenAI(base_url=config.base_url, api_key=config.api_key)
    create_agent(model, [calculate], system_prompt=INSTRUCTIONS).invoke({"messages": task.messages})
