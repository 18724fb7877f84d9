"""Run folders with known contents, for the viewer's tests."""

import json

from agent_r1 import Episode, Step, Termination, Trajectory
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.viewer.app import create_app
from tests.helpers.support import make_task, read_rollouts


def make_step(chat, prompt, reply, **fields):
    if chat is None:
        return Step(chat_completions=[{"role": "user", "content": prompt}], model_response=reply, **fields)
    ids = chat.encode(reply)
    recorded = {"logprobs": [-0.5] * len(ids), "model_response": reply}
    return Step(prompt_ids=chat.encode(prompt), response_ids=ids, **recorded | fields)


def make_episode(name, ending="stop", **roles):
    """`name` is task:attempt. Each role has a list of steps. A reward of 1 is correct."""
    trajectories = [Trajectory(name=role, steps=steps) for role, steps in roles.items()]
    episode = Episode(id=name, task=make_task(name=name.rpartition(":")[0]), trajectories=trajectories)
    episode.termination, episode.is_correct = Termination(ending), episode.reward >= 1
    return episode


def one_step(chat, name, reply, reward, ending="stop"):
    return make_episode(name, ending, agent=[make_step(chat, "a question", reply, reward=reward)])


def write_run(path, chat=None, metrics=(), **rollouts):
    """Rollouts are given as train_1=[episodes]. It adds to a run that exists."""
    path.mkdir(parents=True, exist_ok=True)
    (path / "run.json").write_text(json.dumps({"format_version": 1}))
    for name, episodes in rollouts.items():
        split, iteration = name.split("_")
        write_rollouts(path / f"rollouts/{split}_{int(iteration):06d}.parquet", episodes, chat)
    if metrics:
        RunFolder(path).append("metrics.jsonl", list(metrics))
    return path


def rewards(*values, first=1):
    return [{"step": step, "reward/mean": value} for step, value in enumerate(values, first)]


def assert_opens(folder, iterations):
    """A finished run's curves, settings and last episodes, as the page asks for them."""
    client = create_app([folder]).test_client()

    def ask(route, **query):
        return client.get(f"/api/{route}", query_string={"run": folder.name, "split": "train", **query}).json

    (run, *_), rows = ask("runs"), read_rollouts(folder, f"train_{iterations:06d}")
    assert (run["state"], run["total_steps"], ask("overview")["iteration"]) == ("finished", iterations, iterations)
    assert ask("settings")["backend"] == RunFolder(folder).settings()["backend"]
    step = ask("group", iteration=iterations, task=rows[0]["task_id"])["episodes"][0][0]["steps"][0]
    assert (step["tokens"], step["logprobs"]) == (rows[0]["response_tokens"], rows[0]["logprobs"])
