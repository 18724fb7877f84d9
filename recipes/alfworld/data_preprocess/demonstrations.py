"""Importing a file of demonstrations: each is checked against its training game, and loses its wasted commands."""

import json
from collections import Counter
from itertools import takewhile
from pathlib import Path, PurePosixPath

from agent_r1.data.layouts import VERL_COLUMNS, structured_cell
from agent_r1.data.messages import prompt_messages
from agent_r1.data.tables import Record, iter_rows, read_rows
from agent_r1.data.tasks import require_columns, row_errors
from agent_r1.errors import DataError
from recipes.alfworld.data_preprocess.trials import GAME, GOAL
from recipes.alfworld.demonstrations.goals import Goal, kind_of
from recipes.alfworld.demonstrations.recordings import FILE, Recording, store_recordings
from recipes.alfworld.env.games import find_game, placing_template
from recipes.alfworld.env.scene import NOTHING_HAPPENS
from recipes.alfworld.prompts import split_opening
from recipes.alfworld.transcript import count_kinds, shorten, things_in

MOST_COMMANDS = 10
"""The most commands of a kept demonstration. Longer ones are mostly a search, which the scripted policy shortens."""


def import_demonstrations(path: Path, data_dir: Path) -> None:
    rows = read_rows(data_dir / "train.parquet", VERL_COLUMNS)
    games = {_trial(game := row["extra_info"]["game_relative_path"]): game for _, row in rows}
    kept: dict[str, Recording] = {}
    left_out: Counter[str] = Counter()
    for place, row in iter_rows(path, ("game", "conversations")):
        with row_errors(str(path), place):
            require_columns(row, ["game", "conversations"])
            if (game := games.get(_trial(str(row["game"])))) is None:
                raise ValueError(
                    f"{row['game']!r:.200} is not a training game of {data_dir}. Name it as <task>/<trial>, or remove "
                    "the row: a validation game must not be imitated."
                )
            recording = _without_waste(_recording(row))
            _check_against(recording, find_game(data_dir, game).read())
            goal = Goal.read(split_opening(recording.opening)[1])
        if not goal.is_reached_by(list(zip(recording.commands, map(shorten, recording.answers), strict=True))):
            left_out["do not carry out their whole task"] += 1
        elif recording.uses_a_lamp:
            left_out["use a lamp"] += 1
        elif len(recording.commands) > MOST_COMMANDS:
            left_out[f"take over {MOST_COMMANDS} commands"] += 1
        elif not _counts_down(recording):
            left_out["search in another order than the scripted policy"] += 1
        else:
            left_out["repeat a game"] += game in kept
            kept[game] = min(kept.get(game, recording), recording, key=lambda each: len(each.commands))
    reasons = "".join(f" {count} {reason}." for reason, count in left_out.items() if count)
    if not kept:
        raise DataError(f"No demonstration in {path} can be used.{reasons} Pull without --demonstrations.")
    store_recordings(data_dir, kept)
    print(f"{len(kept)} demonstrations in {data_dir / FILE}.{reasons}")
    print(f"The scripted policy demonstrates the other {len(games) - len(kept)} training games.")


def _trial(game: str) -> tuple[str, ...]:
    """The names of the task's and the trial's folders, which no two splits share."""
    return PurePosixPath(game.strip().replace("\\", "/").removesuffix(GAME)).parts[-2:]


def _recording(row: Record) -> Recording:
    given = structured_cell(row, "conversations", list, "a list of {from, value}")
    turns = [message for message in prompt_messages(given, "conversations") if message["role"] != "system"]
    if [turn["role"] for turn in turns] != ["user", *["assistant", "user"] * max(1, len(turns) // 2)]:
        raise ValueError("it must begin with the game's opening, and then give each command and the game's answer.")
    texts = [turn["content"].strip() for turn in turns]
    if not all(texts) or any("\n" in command for command in texts[1::2]):
        raise ValueError("no message may be empty, and each reply must be one bare command, like 'go to desk 1'.")
    return Recording(texts[0], texts[1::2], texts[2::2])


def _without_waste(recording: Recording) -> Recording:
    """The recording without idle and refused commands. Only what changes no later answer is dropped."""

    def is_waste(at: int) -> bool:
        verb, _, thing = recording.commands[at].partition(" ")
        is_met_again = any(thing in things_in(later) for later in recording.commands[at + 1 :])
        is_idle = verb in ("look", "inventory", "help") or (verb == "close" and not is_met_again)
        return is_idle or recording.answers[at] == NOTHING_HAPPENS

    needed = [at for at in range(len(recording.commands)) if not is_waste(at)]
    commands, answers = ([texts[at] for at in needed] for texts in (recording.commands, recording.answers))
    return Recording(recording.opening, commands, answers)


def _counts_down(recording: Recording) -> bool:
    """Whether each kind of place is searched from its highest number down. Two orders would teach neither."""
    following = count_kinds(split_opening(recording.opening)[0])
    for command in takewhile(lambda command: not command.startswith("take "), recording.commands):
        if command.startswith("go to "):
            kind = kind_of(command.removeprefix("go to "))
            if command != f"go to {kind} {following.get(kind)}":
                return False
            following[kind] -= 1
    return True


def _check_against(recording: Recording, game_text: str) -> None:
    goal, stated = split_opening(recording.opening)[1], GOAL.search(json.loads(game_text)["grammar"])
    if stated and goal != stated[1].strip():
        raise ValueError(f"its task is {goal!r:.100}, but the game's is {stated[1]!r}. Record it on these game files.")
    template = placing_template(game_text)
    for command in recording.commands:
        things = things_in(command)
        is_placing = command.startswith(("put ", "move ")) and len(things) == 2
        if is_placing and command != (wording := template.format(o=things[0], r=things[1])):
            raise ValueError(f"it says {command!r}, but this game wants {wording!r}. Record it on these game files.")
