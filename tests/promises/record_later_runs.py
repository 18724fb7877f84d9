"""Writes stored_later/ with the release 69b3a87: python -m tests.promises.record_later_runs RELEASE_CHECKOUT

Its folders have the same format version as those in stored/, with more files and columns.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path


def record(home):
    from tests.promises import stored_runs
    from tests.promises.stored_runs import LATER, LATER_RUNS, PLACEHOLDER, STORED, agent_r1, later_command, policy

    shutil.copytree(STORED / "model", home / "model")
    shutil.copy(STORED / "agent.py", home)
    rows = [{"prompt": f"What is {n} plus {n * n}?", "answer": str(n + n * n), "Level": n % 3} for n in range(20)]
    (home / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (home / "right.py").write_text("def compute_score(**arguments):\n    return 1\n")
    for name in LATER_RUNS:
        agent_r1("train", *later_command(name))
    agent_r1("eval", "lora", "custom_reward_function.path=right.py", "--output", "evaluation")
    shutil.rmtree(LATER, ignore_errors=True)
    stored_runs.copy(home, LATER, home, PLACEHOLDER)
    shutil.rmtree(LATER / "model")
    (LATER / "agent.py").unlink()
    for name in LATER_RUNS:
        agent_r1("train", *later_command(name), "trainer.total_training_steps=4")
        (weights,) = policy(stored_runs.later_run(name), 4).glob("*.safetensors")
        shutil.copy(weights, LATER / f"{name}.safetensors")


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    import agent_r1

    assert Path(agent_r1.__file__).is_relative_to(sys.argv[1])
    sys.path.remove(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(Path.cwd())
