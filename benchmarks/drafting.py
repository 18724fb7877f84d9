"""Sampling with drafted decoding against without, on the same batches, seeds and weights, in the course of a run.

The tutorial's agent is first warm-started as docs/tutorial.md says. ALFWorld needs its `recipe.data_dir`, and the
`model.path` of a run of examples/alfworld/run_sft.sh. Any other run is described by its overrides alone.
"""

import argparse
import asyncio
import os
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import fmean

from agent_r1 import load_config
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.backends.local.sampling import SharedWeights
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.schema import Config
from agent_r1.data.order import order_of
from agent_r1.data.task_split import load_tasks
from agent_r1.engine.engines import TreeEngine
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.processes.concurrency import new_event_loop
from agent_r1.processes.garbage import libraries_left_uncollected
from agent_r1.trainer.evaluation import with_trained_policy
from agent_r1.trainer.update import Updater
from benchmarks import weather_agent
from benchmarks.common import print_table

RECIPES = {"alfworld": ["recipe=alfworld", "algorithm=gigpo"], "countdown": ["recipe=countdown"], "other": []}


def measure(config: Config, iterations: int) -> None:
    scorers, chat = check_agent(config), load_chat_format(config.actor_rollout_ref.model.path, config)
    order, learners = order_of(load_tasks(config, print)[0], config), LocalLearners(config, chat, False, print)
    sync, updater = SharedWeights(learners, config, chat), Updater(config, learners, iterations + 1, print)
    runner, engine = EpisodeRunner(config, chat, sync.sampler, scorers=scorers), sync.sampler.engine
    assert isinstance(engine, TreeEngine)
    drafters, same = {"without": None, "with": engine.drafter}, []
    found: dict[str, list[list[float]]] = defaultdict(list)
    with closing(learners), asyncio.Runner(loop_factory=new_event_loop) as loop, libraries_left_uncollected():
        # The first batch only starts the workers and gives the drafter an iteration to remember.
        for step in range(iterations + 1):
            tasks, replies = order.take(), []
            for way in ["with", "without"][:: 1 if step % 2 else -1] if step else ["with"]:
                engine.drafter, started = drafters[way], time.perf_counter()
                episodes = loop.run(runner.run(tasks, str(step)))
                sync.release()
                counts = sync.take_metrics()
                figures = [time.perf_counter() - started, counts["rollout/forward_passes"], counts["tokens/sampler"]]
                print(f"Batch {step}, {way} drafts: {figures}", flush=True)
                found[way] += [figures] if step else []
                replies.append([[each.response_ids for each in episode.steps] for episode in episodes])
                if error := next((episode.error for episode in episodes if episode.error), None):
                    raise SystemExit(error)
            same += [first == second for first, second in zip(*replies, strict=True)] if step else []
            if step < iterations and config.actor_rollout_ref.actor.optim.lr:
                updater.update(updater.compute_advantages(episodes, step + 1))
    without, drafted = ([fmean(column) for column in zip(*found[way], strict=True)] for way in drafters)
    rows = zip(("Seconds", "Forward passes", "Tokens computed"), without, drafted, strict=True)
    header = [f"Mean of {iterations} batches", "Without drafts", "With drafts", "Without / with"]
    print_table(header, [[name, f"{old:,.1f}", f"{new:,.1f}", f"{old / new:.2f}"] for name, old, new in rows])
    print(f"{sum(same)} of {len(same)} episodes have the same tokens both ways.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["tutorial", *RECIPES])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="actor.optim.lr=0 skips the updates")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/drafting"))
    args = parser.parse_intermixed_args()
    if args.workload == "tutorial":
        model = weather_agent.warm_start(args.output)
        os.chdir(args.output)
        config = load_config([f"model.path={model}", *args.overrides], "weather.yaml")
    else:
        config = load_config(["profile=cpu", *RECIPES[args.workload], *args.overrides])
    measure(with_trained_policy(config, keeps_adapter=False), args.iterations)


if __name__ == "__main__":
    main()
