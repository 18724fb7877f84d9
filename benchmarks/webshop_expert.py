"""A scripted buyer who knows each goal, and one who takes the last result, through the whole WebShop flow.

SOURCE is a folder with WebShop's own files.
"""

import argparse
import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from thefuzz import fuzz

from agent_r1 import load_config
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.load import quoted
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.runner import EpisodeRunner
from benchmarks.common import print_table
from benchmarks.scripted import Policy, PolicySampler, command_call
from recipes.webshop.data_preprocess.process_webshop import build
from recipes.webshop.env.goals import Goal, load_goals


def oracle_command(goal: Goal, page: str, actions: Sequence[str]) -> str:
    """It takes only what the page offers."""
    if "click[Buy Now]" in actions:
        selected = re.search(r"^Selected: (.*)", page, re.MULTILINE)
        labels = [action.removeprefix("click[")[:-1] for action in actions]
        for value in goal.goal_options:
            nearest = max(labels, key=lambda label: (fuzz.token_set_ratio(label, value), fuzz.ratio(label, value)))
            if f": {nearest};" not in f"{selected and selected[1]};":
                return f"click[{nearest}]"
        return "click[Buy Now]"
    clicks = (action for action in (f"click[{goal.asin}]", "click[Next >]") if action in actions)
    return next(clicks, f"search[{goal.name}]")


def oracle(goals: Sequence[Goal]) -> Policy:
    by_instruction = {goal.instruction_text: goal for goal in goals}

    def policy(prompt: str) -> str:
        instruction = prompt.partition("Instruction: ")[2].partition("\n\n")[0]
        return command_call(oracle_command(by_instruction[instruction], *_read(prompt)))

    return policy


def careless(prompt: str) -> str:
    """Buys the last result for the instruction, with no options."""
    page, actions = _read(prompt)
    if "click[Buy Now]" in actions:
        return command_call("click[Buy Now]")
    if results := re.findall(r"^\[(\w{10})\] ", page, re.MULTILINE):
        return command_call(f"click[{results[-1]}]")
    return command_call(f"search[{prompt.partition('Instruction: ')[2].splitlines()[0]}]")


def _read(prompt: str) -> tuple[str, list[str]]:
    page, _, rest = prompt.rpartition("Current page:\n")[2].partition("\n\nAvailable actions: ")
    return page, re.split(r", (?=click\[)", rest.partition("\n")[0])


def _measure(source: Path, kind: str, folder: Path) -> list[list[object]]:
    build(source, folder, kind)
    overrides = ["recipe=webshop", "profile=cpu", f"recipe.data_dir={quoted(str(folder))}", "data.val_max_samples=-1"]
    overrides += ["recipe.prompt_style=history", "actor_rollout_ref.rollout.agent.max_steps=15"]
    config = load_config(overrides)
    check_agent(config)
    chat = load_chat_format(config.actor_rollout_ref.model.path)
    train, test = load_tasks(config, print)
    tasks = (test + train)[:500]
    rows: list[list[object]] = []
    for name, policy in (("oracle", oracle(load_goals(folder / "goals.json"))), ("careless", careless)):
        episodes = asyncio.run(EpisodeRunner(config, chat, PolicySampler(chat, policy)).run(tasks, is_validation=True))
        if failed := next((episode for episode in episodes if episode.error), None):
            raise SystemExit(f"{failed.task.id} failed:\n{failed.traceback}")
        means = (f"{100 * fmean(each.metrics[key] for each in episodes):.1f}" for key in ("task_score", "acc"))
        longest = max(len(step.prompt_ids) for episode in episodes for step in episode.steps)
        rows.append([f"{len(tasks)} {kind}", name, *means, longest])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    source = parser.parse_args().source
    with TemporaryDirectory() as folder:
        rows = [row for kind in ("human", "synthetic") for row in _measure(source, kind, Path(folder, kind))]
    print_table(["Goals", "Buyer", "Score", "Success %", "Longest prompt"], rows)


if __name__ == "__main__":
    main()
