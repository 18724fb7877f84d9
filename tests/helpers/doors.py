"""A two-step task with a delayed reward, which a tiny model learns in seconds."""

import itertools

from tests.helpers import tiny
from tests.helpers.agents import Doors
from tests.helpers.support import ROOT, write_jsonl


def doors_task(folder, **shape):
    tiny.save_model(folder, tokenizer=tiny.word_tokenizer(Doors.WORDS), initializer_range=0.02, **shape)
    rows = [{"prompt": "go", "signs": signs} for signs in itertools.product(Doors.WORDS[:2], repeat=2)]
    tasks = write_jsonl(folder / "tasks.jsonl", rows)
    return [
        f"model.path={folder}",
        f"data.train_files={tasks}",
        f"data.val_files={tasks}",
        "data.max_response_length=1",
        "agent.default_agent_flow=agent_env_loop",
        f"agent.flow_args.env_type={ROOT}/tests/helpers/agents.py:Doors",
        "rollout.n=32",
        "rollout.val_kwargs={n:50,temperature:1}",
        "actor.optim.lr=3e-3",
        "critic.optim.lr=1e-3",
        "trainer.total_training_steps=50",
        "trainer.test_freq=50",
        "trainer.save_freq=-1",
    ]
