"""What rules without a model reach on the cpu profile's validation goals, whose products training never asks for."""

import argparse
import asyncio
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from agent_r1 import Task, load_config
from agent_r1.chat.loading import load_chat_format
from agent_r1.data.task_split import load_validation_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.runs.report import Report
from agent_r1.services.managed import services_stopped_afterwards
from agent_r1.trajectory import Message
from benchmarks.common import print_table
from benchmarks.scripted import PolicySampler
from recipes.webshop.player import demonstrator


def first_hit(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    commands = iter([f"search[{task.instruction}]", "click[1]"])
    return lambda messages: next(commands, "click[Buy Now]")


RULES = {"Search the instruction, buy the first hit": first_hit, "The warm start's scripted shopper": demonstrator}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as recipe.data_dir=FOLDER")
    config = load_config(["recipe=webshop", "profile=cpu", *parser.parse_args().overrides])
    check_agent(config)
    chat, tasks = load_chat_format(config.actor_rollout_ref.model.path, config), load_validation_tasks(config, print)
    rows = []
    with services_stopped_afterwards():
        for name, rule in RULES.items():
            runner = EpisodeRunner(config, chat, PolicySampler(chat, str), demonstrator=rule)
            episodes = asyncio.run(runner.run(tasks, is_validation=True))
            if failed := next((episode for episode in episodes if episode.error), None):
                raise SystemExit(f"{failed.task.id} failed:\n{failed.traceback}")
            report, score = Report.of(episodes), fmean(episode.metrics["task_score"] for episode in episodes)
            assert report.accuracy is not None and report.interval
            success = "{:.1%} ({:.1%} to {:.1%})".format(report.accuracy, *report.interval)
            rows.append([name, len(tasks), success, f"{100 * score:.1f}"])
    print_table(["", "Goals", "Success (95% interval)", "Score"], rows)


if __name__ == "__main__":
    main()
