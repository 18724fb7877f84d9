"""What record.py and the tests both do with the stored runs."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM

from agent_r1.cli import main
from tests.helpers.tiny import plain_logprobs

STORED = Path(__file__).with_name("stored")
PLACEHOLDER = "/path/to/stored"
RUNS = ("critic", "lora")
STORED_STEP, LAST_STEP = 2, 4
LATER = STORED.with_name("stored_later")
_SHARED = [
    *("profile=cpu", "algorithm=reinforce", "data.train_files=tasks.jsonl", "custom_reward_function.path=agent.py"),
    *("data={train_batch_size:3,max_response_length:6}", "rollout={n:1,top_k:1}", "actor.optim.lr=2e-3"),
    "trainer={total_training_steps:2,test_freq:2,save_freq:2}",
]
LATER_RUNS = ("full", "lora")


def later_run(name):
    """In the current folder. The first has the name that the release gave it."""
    return next(Path("runs").glob("reinforce-model-*")).resolve() if name == "full" else Path(name).resolve()


def later_command(name):
    if name == "full":
        return [*_SHARED, "model.path=model"]
    return [*_SHARED, f"model.path={later_run('full')}", "model.lora_rank=2", "trainer={seed:1,default_local_dir:lora}"]


def copy(source, target, old, new):
    """A run names its model, tasks and code by their absolute paths."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".lock"), dirs_exist_ok=True)
    for path in target.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml", ".md"):
            path.write_text(path.read_text(encoding="utf-8").replace(str(old), str(new)), encoding="utf-8")


def agent_r1(*arguments):
    assert main(list(map(str, arguments))) == 0


def resume(run):
    agent_r1("train", "--conf", run / "config.yaml", f"trainer.total_training_steps={LAST_STEP}")


def policy(run, step):
    return run / f"checkpoints/step_{step}/huggingface"


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def rollouts(run, name):
    rows = pq.read_table(run / f"rollouts/{name}.parquet").to_pylist()
    return sorted(rows, key=lambda row: (row["task_id"], row["step_index"]))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def logprobs(model, rows):
    return torch.cat([plain_logprobs(model, row["prompt_ids"], row["response_ids"]) for row in rows]).tolist()


def gateway_failures(routes, folder, scratch):
    tasks, output = scratch / "routes.jsonl", scratch / "routes"
    tasks.write_text(json.dumps({"question": "\n".join(routes), "answer": "0"}))
    code = folder / "agent.py"
    main(
        [
            *("eval", str(tasks), "profile=cpu", "data.max_response_length=2", f"custom_reward_function.path={code}"),
            *(f"--agent={code}:call_routes", f"--model={folder / 'model'}", f"--output={output}"),
        ]
    )
    if (output / "errors.jsonl").exists():
        return (output / "errors.jsonl").read_text()
    return "" if rollouts(output, "val_000000") else "No call was recorded."
