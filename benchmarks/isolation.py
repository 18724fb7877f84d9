"""The ratio of an iteration of the default Countdown run with workers to one under `agent.isolation=thread`.

Each batch is sampled in both ways, in turns and on the same weights, and then trained on once.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean, stdev

import psutil

from agent_r1 import load_config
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
WAYS = ["thread", "workers"]
Times = dict[str, list[float]]


def cpu_seconds() -> float:
    """Of this process and all its descendants, living or ended."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [own, *own.children(recursive=True)])


@contextmanager
def timed(name: str, wall: Times, cpu: Times) -> Iterator[None]:
    used, started = cpu_seconds(), time.perf_counter()
    yield
    wall[name].append(time.perf_counter() - started)
    cpu[name].append(cpu_seconds() - used)


def summary(times: Times) -> list[str]:
    thread, workers, update = (times[name][1:] for name in [*WAYS, "update"])
    added = [ours - plain for ours, plain in zip(workers, thread, strict=True)]
    iteration, error = fmean(thread) + fmean(update), stdev(added) / len(added) ** 0.5
    ratio = f"{1 + fmean(added) / iteration:.3f} ± {error / iteration:.3f}"
    return [f"{iteration:.2f} s", f"{iteration + fmean(added):.2f} s", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=20, help="after one that warms up")
    parser.add_argument("--isolation", choices=["auto", "process"], default="auto", help="default: %(default)s")
    args = parser.parse_args()
    iterations, modes = args.iterations, {"thread": "thread", "workers": args.isolation}
    configs = {way: load_config([*DEFAULT_RUN, f"agent.isolation={modes[way]}"]) for way in WAYS}
    config = configs["thread"]
    check_agent(config)
    chat = load_chat_format(config.actor_rollout_ref.model.path)
    order = TaskOrder(load_tasks(config, print)[0], config.data.train_batch_size, 0, shuffle=True)
    wall: Times = defaultdict(list)
    cpu: Times = defaultdict(list)
    backend = LocalLearners(config, chat, False, print)
    sync = SharedWeights(backend, config, chat)
    runners = {way: EpisodeRunner(configs[way], chat, sync.sampler) for way in WAYS}
    with closing(backend), asyncio.Runner(loop_factory=new_event_loop) as loop, libraries_left_uncollected():
        updater = Updater(config, backend, 160, print)
        for step in range(1, iterations + 2):
            tasks = order.take()
            for way in WAYS[:: 1 if step % 2 else -1]:
                with timed(way, wall, cpu):
                    episodes = loop.run(runners[way].run(tasks, str(step)))
                    sync.release()
                if error := next((episode.error for episode in episodes if episode.error), None):
                    raise SystemExit(error)
            with timed("update", wall, cpu):
                updater.update(updater.compute_advantages(episodes, step))
    rows = [["wall time", *summary(wall)], ["CPU time of all processes", *summary(cpu)]]
    print_table([f"An iteration, mean of {iterations}", *modes.values(), "Ratio, with its standard error"], rows)


if __name__ == "__main__":
    main()
