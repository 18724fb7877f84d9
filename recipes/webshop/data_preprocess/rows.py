"""The rows of a run. A row only names a goal: the shop holds its instruction, and scores it."""

import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.release import require_data
from agent_r1.data.tables import Record, read_rows
from agent_r1.errors import DataError
from recipes.webshop.env.goals import Goal
from recipes.webshop.layout import RELEASE_MEGABYTES, TASK_FILES

HELD_OUT_ONE_IN = 3
TRAINING_GOALS_PER_PRODUCT = 4


def goal_row(goal: Goal, goal_index: int, data_source: str, split: str, index: int) -> Record:
    """A goal as a verl-style row, in the layout of the release."""
    shared = {"goal_index": goal_index, "asin": goal.asin, "instruction": goal.instruction_text}
    truth = shared | {"attributes": goal.attributes, "price_upper": float(goal.price_upper)}
    truth["goal_options"] = [{"name": "", "value": value} for value in goal.goal_options]
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": goal.instruction_text}],
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"index": index, "split": split, **shared, "category": goal.category, "query": goal.query},
    }


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> Record:
    """The row in verl's layout, with its `goal_index` checked. A raw row needs only that column."""
    extra_info = row.get("extra_info") or {}
    given = extra_info.get("goal_index", row.get("goal_index"))
    digits = str(given).strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise ValueError(f"goal_index must be the number of a goal in goals.json, from 0 up, not {given!r:.40}.")
    return {
        **row,
        "data_source": row.get("data_source") or "webshop",
        "prompt": row.get("prompt") or f"WebShop goal {int(digits)}",
        "extra_info": {**extra_info, "goal_index": int(digits)},
    }


def stored_rows(split: str, recipe: Mapping[str, Any]) -> list[Record]:
    data_dir = Path(recipe["data_dir"]).expanduser().absolute()
    path = data_dir / TASK_FILES["train" if split == "train" else "test"]
    require_data("webshop", data_dir, [path], RELEASE_MEGABYTES)
    return [row for _, row in read_rows(path, VERL_COLUMNS)]


def rows_split_by_product(split: str, recipe: Mapping[str, Any]) -> list[Record]:
    """A split's rows, divided so that no training goal asks for a held-out product.

    Each held-out product has one goal, so that they count alike: a product has a synthetic goal for every combination
    of its options, and some have hundreds.
    """
    is_training, taken, rows = split == "train", Counter[str](), []
    # By instruction, since two products may have the same one.
    stored = {repr(row.get("prompt")): row for name in ("val", "train") for row in stored_rows(name, recipe)}
    for row in stored.values():
        if not (asin := (row.get("extra_info") or {}).get("asin")):
            raise DataError(
                f"A goal in {recipe['data_dir']} has no extra_info.asin. Set data.train_files and val_files."
            )
        taken[asin] += 1
        is_held_out = zlib.crc32(asin.encode()) % HELD_OUT_ONE_IN == 0
        if is_held_out != is_training and taken[asin] <= (TRAINING_GOALS_PER_PRODUCT if is_training else 1):
            rows.append(row | {"data_source": "webshop_train" if is_training else "webshop_unseen_products"})
    return rows
