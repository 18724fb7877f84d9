"""Countdown puzzles as verl-style rows."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from recipes.countdown import prompts
from recipes.countdown.puzzles import Puzzle, generate

GENERATED = {"val": (0, 500), "train": (500, 8500)}


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A puzzle is one task, however it is worded and in whichever order its numbers stand."""
    row = worded(row, recipe["prompt_style"])
    return row | {"task_key": f"countdown {Puzzle(row['target'], tuple(row['nums'])).key}"}


def worded(row: Mapping[str, Any], prompt_style: str) -> dict[str, Any]:
    """A prompt that this recipe wrote follows the style. Anyone else's is kept as it is."""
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
    """Both splits are cut from one stream without repeats, so they are disjoint."""
    puzzles = islice(generate(recipe["numbers"], recipe["data_seed"]), *GENERATED[split])
    return [{"target": puzzle.target, "nums": list(puzzle.numbers)} for puzzle in puzzles]
