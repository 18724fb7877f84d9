"""An environment of the verifiers library, which plays and scores its own episodes through the gateway.

Needs `pip install verifiers==0.3.1`, the last version that has `load_environment` and its classes.
"""

import logging
from pathlib import Path
from typing import Any

import verifiers
from datasets import Dataset
from verifiers.clients import OpenAIChatCompletionsClient

from agent_r1 import AgentConfig, Task, Trajectory, train


class Raise(logging.Handler):
    """A rubric logs the exception of a reward function, and gives 0. This fails the episode instead."""

    def emit(self, record: logging.LogRecord) -> None:
        raise RuntimeError(record.getMessage())


def says_the_answer(completion: list[Any], answer: str) -> float:
    return float(completion[-1].content.strip() == answer)


# For an installed one: verifiers.load_environment(name)
SUMS = [{"question": f"{a}+{b}=", "answer": str(a + b)} for a in range(20) for b in range(20)]
ENVIRONMENT = verifiers.SingleTurnEnv(dataset=Dataset.from_list(SUMS), rubric=verifiers.Rubric([says_the_answer]))
logging.getLogger("verifiers").addHandler(Raise(logging.ERROR))
ROWS = ENVIRONMENT.get_dataset()
TASKS = [{"prompt": row["prompt"], "place": place} for place, row in enumerate(ROWS)]


async def play(task: Task, config: AgentConfig) -> Trajectory:
    client = OpenAIChatCompletionsClient(config.async_client())
    output = await ENVIRONMENT.run_rollout(ROWS[task["place"]], client, config.model, {})
    if output.get("error"):
        raise RuntimeError(output["error"])
    return Trajectory(reward=output["reward"])


def main(settings: dict[str, Any]) -> Path:
    return train(settings, tasks=TASKS, flow=play)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 8, "max_response_length": 4}, "trainer.total_training_steps": 20})
