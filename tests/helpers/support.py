import asyncio
import json
import uuid
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from agent_r1 import Task, load_config
from agent_r1.backends.protocols.sampler import Sample
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.flow.base import FLOWS
from agent_r1.flow.evaluators import EVALUATORS
from agent_r1.processes.concurrency import new_event_loop
from agent_r1.registry import load_module


def expand(overrides):
    return ["profile=cpu", *overrides]


def configure(*overrides):
    """With threads, since starting workers takes longer than most tests do."""
    return load_config(expand(["agent.isolation=thread", *overrides]))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def read_rollouts(folder, name):
    return pq.read_table(folder / "rollouts" / f"{name}.parquet").to_pylist()


def make_row(prompt, response, **fields):
    # Imported here, since each worker process that runs a test's function imports this file, and torch takes seconds.
    from agent_r1.backends.protocols.learner import TrainingSample

    targets = len(prompt) + np.arange(len(response))
    return TrainingSample(
        np.array([*prompt, *response]), targets, {k: np.full(len(response), v) for k, v in fields.items()}
    )


def make_task(text="hello", truth=None, name="task", **columns):
    return Task(name, [{"role": "user", "content": text}], ground_truth=truth, metadata=columns)


class ScriptedSampler:
    """Stands in for a strong model: `policy` maps the prompt's text to a reply, as text or as ids."""

    cache_tokens = 10**9

    def __init__(self, chat, policy):
        self.chat = chat
        self.policy = policy if callable(policy) else lambda prompt, replies=iter(policy): next(replies)  # noqa: B008
        self.prompts = []

    async def sample(self, prompt, params):
        self.prompts.append(self.chat.decode(prompt.array, keep_special=True))
        reply = self.policy(self.prompts[-1])
        ids = [*(self.chat.encode(reply) if isinstance(reply, str) else reply), self.chat.tokenizer.eos_token_id]
        kept = ids[: params.max_tokens]
        return Sample(kept, [-0.5] * len(kept), "stop" if kept == ids else "length")


def play(chat, policy, tasks, *overrides, is_validation=False):
    """The episodes of a scripted policy through the real runner, and the prompts that it saw."""
    config = configure("rollout.n=1", *overrides)
    for module in config.imports:
        load_module(module)
    sampler = policy if isinstance(policy, ScriptedSampler) else ScriptedSampler(chat, policy)
    with asyncio.Runner(loop_factory=new_event_loop) as loop:
        return loop.run(EpisodeRunner(config, chat, sampler).run(tasks, is_validation=is_validation)), sampler.prompts


def registered(registry, entry):
    name = f"entry_{uuid.uuid4().hex}"
    registry.add(name, entry)
    return name


def play_flow(chat, policy, flow, *overrides, judged_by=lambda task, episode: 1.0, tasks=None):
    names = f"default_agent_flow:{registered(FLOWS, flow)},evaluator:{registered(EVALUATORS, judged_by)}"
    return play(chat, policy, tasks or [make_task()], f"agent={{{names}}}", *overrides)


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ALGORITHMS = ["ppo", "steppo", "grpo", "rloo", "reinforce", "reinforce_plus_plus", "gspo", "gigpo"]
WITH_VARIANTS = [*ALGORITHMS, "dapo", "dr_grpo", "cispo", "capo", "graphgpo"]


ROOT = Path(__file__).parents[2]
