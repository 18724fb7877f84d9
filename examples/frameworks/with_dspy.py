"""DSPy. The run turns its cache off, since a cached reply was not sampled."""

import dspy

from agent_r1 import AgentConfig, Episode, Task

solver = dspy.Predict("question -> answer")


def agent(task: Task, config: AgentConfig) -> Episode:
    with dspy.context(lm=dspy.LM("openai/gpt-4o-mini", api_base=config.base_url, api_key=config.api_key)):
        return Episode(artifacts={"answer": solver(question=task.instruction).answer})
