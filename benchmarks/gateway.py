"""What the gateway adds to an iteration of the default Countdown run.

Each batch is sampled in every way, in turns and on the same weights, and then trained on once.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from contextlib import closing

import aiohttp
from openai import OpenAI

from agent_r1 import AgentConfig, Task, load_config
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.backends.local.sampling import SharedWeights
from agent_r1.chat.loading import load_chat_format
from agent_r1.data.order import TaskOrder
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.processes.concurrency import new_event_loop
from agent_r1.processes.garbage import libraries_left_uncollected
from agent_r1.trainer.update import Updater
from benchmarks.common import print_table

DEFAULT_RUN = ["recipe=countdown", "profile=cpu"]
FLOWS = {
    "no gateway": "countdown",
    "a bare HTTP request": "benchmarks.gateway:bare_request",
    "`config.async_client()`": "benchmarks.gateway:given_client",
    "a new `OpenAI(...)` per episode": "benchmarks.gateway:own_client",
}


async def bare_request(task: Task, config: AgentConfig) -> None:
    async with aiohttp.request(
        "POST", f"{config.base_url}/chat/completions", json={"messages": task.messages}
    ) as reply:
        await reply.json()


async def given_client(task: Task, config: AgentConfig) -> None:
    await config.async_client().chat.completions.create(model=config.model, messages=task.messages)


def own_client(task: Task, config: AgentConfig) -> None:
    with OpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        client.chat.completions.create(model=config.model, messages=task.messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=12, help="after one that warms up")
    iterations = parser.parse_args().iterations
    config = load_config(DEFAULT_RUN)
    check_agent(config)
    chat = load_chat_format(config.actor_rollout_ref.model.path)
    order = TaskOrder(load_tasks(config, print)[0], config.data.train_batch_size, 0, shuffle=True)
    seconds: dict[str, list[float]] = defaultdict(list)
    backend = LocalLearners(config, chat, False, print)
    sync = SharedWeights(backend, config, chat)
    with closing(backend), asyncio.Runner(loop_factory=new_event_loop) as loop, libraries_left_uncollected():
        updater = Updater(config, backend, 160, print)
        for step in range(1, iterations + 2):
            tasks = order.take()
            for name in [*FLOWS][:: 1 if step % 2 else -1]:
                flow = f"actor_rollout_ref.rollout.agent.default_agent_flow={FLOWS[name]}"
                runner = EpisodeRunner(load_config([*DEFAULT_RUN, flow]), chat, sync.sampler)
                started = time.perf_counter()
                episodes = loop.run(runner.run(tasks, str(step)))
                sync.release()
                seconds[name].append(time.perf_counter() - started)
                if error := next((episode.error for episode in episodes if episode.error), None):
                    raise SystemExit(error)
            started = time.perf_counter()
            updater.update(updater.compute_advantages(episodes, step))
            seconds["update"].append(time.perf_counter() - started)
    mean = {name: sum(each[1:]) / iterations for name, each in seconds.items()}
    plain = mean["no gateway"] + mean["update"]
    rows = [[name, f"{mean[name]:.2f} s", f"{(mean[name] - mean['no gateway']) / plain:+.1%}"] for name in FLOWS]
    print_table(["Flow", "Sampling", f"Added to an iteration of {plain:.2f} s"], rows)


if __name__ == "__main__":
    main()
