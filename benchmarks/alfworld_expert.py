"""A scripted expert plays ALFWorld walkthroughs through the sampler interface, the flow, the tool and the engine.

The folder that it is given holds json_2.1.1/ and walkthroughs.jsonl, whose lines have `game` (a path in that folder),
`actions` and `observations`.
"""

import argparse
import asyncio
import json
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agent_r1 import Episode, Task, load_config
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.load import quoted
from agent_r1.config.schema import Config
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.runner import EpisodeRunner
from benchmarks.common import print_table
from benchmarks.scripted import Policy, PolicySampler, command_call
from recipes.alfworld.data_preprocess.process_alfworld import build


def read_walkthroughs(source: Path) -> dict[str, dict[str, Any]]:
    """By game_relative_path."""
    lines = map(json.loads, (source / "walkthroughs.jsonl").read_text().splitlines())
    return {line["game"].removeprefix("json_2.1.1/"): line for line in lines}


def follow(plan: Sequence[str]) -> Policy:
    """It reads from the prompt how far it is, and says only what the prompt admits. After the plan it looks around."""

    def policy(prompt: str) -> str:
        done = len(re.findall(r"^\d+\. ", prompt, re.MULTILINE))
        wanted = plan[done] if done < len(plan) else "look"
        admitted = prompt.partition("Admissible commands: ")[2].partition("\n")[0].split(", ")
        wordings = (wanted, re.sub(r"^put (.*) in/on ", r"move \1 to ", wanted))
        return command_call(next(command for command in admitted if command in wordings))

    return policy


async def _play(config: Config, chat: ChatFormat, task: Task, plan: Sequence[str]) -> Episode:
    (episode,) = await EpisodeRunner(config, chat, PolicySampler(chat, follow(plan))).run([task], is_validation=True)
    if episode.error:
        raise SystemExit(f"{task.id} failed:\n{episode.traceback}")
    return episode


async def _compare(config: Config, walkthroughs: dict[str, dict[str, Any]]) -> list[object]:
    chat = load_chat_format(config.actor_rollout_ref.model.path)
    train, val = load_tasks(config, print)
    won = identical = won_short = longest = 0
    for task in train + val:
        known = walkthroughs[task.metadata["extra_info"]["game_relative_path"]]
        expert = await _play(config, chat, task, known["actions"])
        won += expert.reward == 1
        seen = zip(expert.steps[1:], known["observations"][1:], strict=False)
        identical += all(f"Observation: {text}\n" in chat.decode(step.prompt_ids) for step, text in seen)
        longest = max(longest, *(len(step.prompt_ids) for step in expert.steps))
        won_short += (await _play(config, chat, task, known["actions"][:-1])).reward != 0
    return [len(train + val), won, identical, won_short, longest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    source = parser.parse_args().source
    with TemporaryDirectory() as folder:
        build(source, Path(folder))
        overrides = ["recipe=alfworld", "profile=cpu", f"recipe.data_dir={quoted(folder)}", "data.val_max_samples=-1"]
        config = load_config([*overrides, "recipe.prompt_style=short", "actor_rollout_ref.rollout.agent.max_steps=10"])
        check_agent(config)
        row = asyncio.run(_compare(config, read_walkthroughs(source)))
    print_table(["Games", "Won", "Observations as recorded", "Won without the last command", "Longest prompt"], [row])


if __name__ == "__main__":
    main()
