"""Countdown puzzles as verl-style rows."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from recipes.countdown import prompts
from recipes.countdown.puzzles import Puzzle, generate

GENERATED = {"val": (0, 500), "train": (500, 8500)}


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The row with its prompt and task key. The key is the same for any wording and any order of the numbers."""
    row = worded(row, recipe["prompt_style"])
    return row | {"task_key": f"countdown {Puzzle(row['target'], tuple(row['nums'])).key}"}


def worded(row: Mapping[str, Any], prompt_style: str) -> dict[str, Any]:
    """The row in verl's layout, with a prompt in this style. A prompt that this recipe did not write is kept."""
    puzzle = Puzzle.from_row(row)
    prompt = row.get("prompt")
    if not prompt or any(prompt == prompts.whole_puzzle(puzzle, style) for style in prompts.STYLES):
        prompt = prompts.whole_puzzle(puzzle, prompt_style)
    return {
        **row,
        "target": puzzle.target,
        "nums": list(puzzle.numbers),
        "data_source": row.get("data_source") or "countdown",
        "prompt": prompt,
        "reward_model": {"style": "rule", "ground_truth": {"target": puzzle.target, "numbers": list(puzzle.numbers)}},
    }


def generated_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The generated puzzles of a split. Both splits are cut from one stream without repeats, so they are disjoint."""
    puzzles = islice(generate(recipe["numbers"], recipe["data_seed"]), *GENERATED[split])
    return [{"target": puzzle.target, "nums": list(puzzle.numbers)} for puzzle in puzzles]
