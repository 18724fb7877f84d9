"""Generated puzzles and their checker. Needs `pip install reasoning-gym`."""

from pathlib import Path
from typing import Any

import reasoning_gym

from agent_r1 import Episode, Task, read_reply, train

PUZZLES = reasoning_gym.create_dataset("leg_counting", size=500, seed=0, min_animals=1, max_animals=2)
TASKS = [
    {"question": f"{each['question']}\nReply with the answer alone.", "place": n} for n, each in enumerate(PUZZLES)
]


def check(task: Task, episode: Episode) -> float:
    reply = read_reply(episode.steps[-1].model_response).content.strip()
    return PUZZLES.score_answer(reply, PUZZLES[task["place"]])


def main(settings: dict[str, Any]) -> Path:
    return train(settings, tasks=TASKS, evaluator=check)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 8, "max_response_length": 16}, "trainer.total_training_steps": 20})
