"""The rows of a run: the files in recipe.data_dir, each tied to its game."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.release import require_data
from agent_r1.data.tables import Record, read_rows
from recipes.alfworld.env.games import find_game

VALIDATION_SPLITS = ("valid_seen", "valid_unseen")
RELEASE_MEGABYTES = 1300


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


def _data_dir(recipe: Mapping[str, Any]) -> Path:
    return Path(recipe["data_dir"]).expanduser().absolute()
