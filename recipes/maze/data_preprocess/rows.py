"""Mazes as rows. A row holds a seed, from which the environment generates and draws its maze."""

from collections.abc import Mapping
from typing import Any

from agent_r1.data.columns import is_blank
from agent_r1.errors import ConfigError
from recipes.maze.env.game import generate
from recipes.maze.prompts import first_prompt

SHAPE = ("size", "max_distance")
SEEDS_PER_MAZE = 50
"""How many seeds are tried for each maze that is wanted. A small grid has few different ones."""


def default_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Mazes that all differ, in which the best first moves take turns. The first ones validate."""
    wanted = recipe["val_mazes"] + (0 if split == "val" else recipe["train_mazes"])
    seeds: dict[str, int] = {}
    for seed in range(SEEDS_PER_MAZE * wanted):
        if len(seeds) < wanted and seed % 4 == len(seeds) % 4:
            try:
                seeds.setdefault(str(generate(seed, *(recipe[name] for name in SHAPE))), seed)
            except ValueError as error:
                raise ConfigError(str(error)) from None
    if len(seeds) < wanted:
        raise ConfigError(f"Found only {len(seeds)} different mazes. Raise recipe.size, or lower recipe.train_mazes.")
    return [{"seed": seed} for seed in list(seeds.values())[0 if split == "val" else recipe["val_mazes"] :]]


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A row may give its own `size` and `max_distance`."""
    given = {name: recipe.get(name) if is_blank(row.get(name)) else row[name] for name in ("seed", *SHAPE)}
    numbers = {name: _whole(name, value) for name, value in given.items()}
    maze = generate(*numbers.values())
    truth = {"ground_truth": maze.best_moves()[0]}
    own = {"data_source": "maze", "prompt": first_prompt(), "reward_model": truth, "task_key": str(maze)}
    return {**row, **numbers, **own}


def _whole(name: str, value: Any) -> int:
    try:
        return int(str(value).strip().removesuffix(".0"))
    except ValueError:
        raise ValueError(f"the column '{name}' must hold a whole number, not {value!r:.30}.") from None
