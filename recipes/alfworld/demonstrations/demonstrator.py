"""The demonstrator of `algorithm=sft`: it plays a training game from its recording, or else by the scripted policy."""

import random
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call
from recipes.alfworld import transcript
from recipes.alfworld.demonstrations.goals import Goal
from recipes.alfworld.demonstrations.priors import training_priors
from recipes.alfworld.demonstrations.recordings import find_recording
from recipes.alfworld.demonstrations.searcher import Play, Searcher
from recipes.alfworld.env.games import find_game, placing_template
from recipes.alfworld.prompts import COMPACT, read_step_prompt

WHEN_LOST = "look"


def _replay(commands: Iterable[str]) -> Play:
    for command in commands:  # noqa: UP028  (`yield from` would pass on what is sent, which a list does not take)
        yield command


def demonstrate(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    data_dir, game = Path(task["data_dir"]), task["extra_info"]["game_relative_path"]
    is_compact = recipe["prompt_style"] == COMPACT
    play: Play | None = None

    def start(room: str, goal: str) -> Play:
        if recording := find_recording(data_dir, game):
            return _replay(recording.commands)
        placing = placing_template(find_game(data_dir, game).read())
        priors, rng = training_priors(data_dir), random.Random(game)
        return Searcher(Goal.read(goal), transcript.count_kinds(room), priors, placing, rng).play()

    def next_command(text: str) -> str:
        nonlocal play
        if play is None:
            play = start(*(transcript.read_opening(text) if is_compact else read_step_prompt(text)))
            return next(play)
        try:
            return play.send(text if is_compact else transcript.shorten(read_step_prompt(text)[0]))
        except StopIteration:  # The game disagrees that the task is done, so this episode will be left out.
            return WHEN_LOST

    def player(messages: list[Message]) -> str:
        command = next_command(messages[-1]["content"])
        return command if is_compact else write_call("env_step", {"command": command})

    return player
