"""The rows of a run: the files in recipe.data_dir, each tied to its game."""

import random
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.release import require_data
from agent_r1.data.tables import Record, read_rows
from recipes.alfworld.env.games import find_game

VALIDATION_SPLITS = ("valid_seen", "valid_unseen")
RELEASE_MEGABYTES = 1300
GAMES_PER_TYPE = 300
"""About as many as the rarest type, the one with a lamp, has."""


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> Record:
    relative_path = (row.get("extra_info") or {}).get("game_relative_path")
    if not relative_path or not isinstance(relative_path, str):
        raise ValueError("extra_info.game_relative_path is missing. Make the file with: agent-r1 dataset pull alfworld")
    data_dir = _data_dir(recipe)
    find_game(data_dir, relative_path)
    # Games in different rooms share a goal.
    row = {**row, "task_key": relative_path, "reward_model": {"style": "rule", "ground_truth": None}}
    return {**row, "data_source": row.get("data_source") or "alfworld", "data_dir": str(data_dir)}


def stored_rows(split: str, recipe: Mapping[str, Any]) -> list[Record]:
    data_dir = _data_dir(recipe)
    paths = [data_dir / f"{name}.parquet" for name in (["train"] if split == "train" else VALIDATION_SPLITS)]
    present = [path for path in paths if path.is_symlink() or path.exists()]
    require_data("alfworld", data_dir, present or paths, RELEASE_MEGABYTES)
    return [row for path in present for _, row in read_rows(path, VERL_COLUMNS)]


def balanced_rows(split: str, recipe: Mapping[str, Any]) -> list[Record]:
    """For the warm start, which sees too few games to learn a rare task type from its usual share."""
    rows, by_type = stored_rows(split, recipe), defaultdict(list)
    if split != "train":
        return rows
    for row in rows:
        by_type[(row.get("extra_info") or {}).get("task_type_raw")].append(row)
    rng = random.Random(0)
    return [row for own in by_type.values() for row in rng.sample(own, min(len(own), GAMES_PER_TYPE))]


def _data_dir(recipe: Mapping[str, Any]) -> Path:
    return Path(recipe["data_dir"]).expanduser().absolute()
