"""ALFWorld's raw trials, <split>/<task>/<trial>/, as verl-style rows."""

import json
import re
from pathlib import Path
from typing import Any

from agent_r1.data.tables import Record
from agent_r1.errors import DataError
from recipes.alfworld.prompts import GOAL_MARK

GAME = "game.tw-pddl"
FAMILIES = {
    "pick_and_place_simple": "pick_and_place",
    "look_at_obj_in_light": "look_at_obj_in_light",
    "pick_two_obj_and_place": "pick_two_obj_and_place",
    **{f"pick_{verb}_then_place_in_recep": f"pick_{verb}_then_place" for verb in ("clean", "heat", "cool")},
}
GOAL = re.compile(rf'{GOAL_MARK} *([^"\n]+)')


def trial_row(game_file: Path, split: str, index: int) -> Record | None:
    """The row of one trial, or None if its game is not solvable or not of the six task types."""
    game = _read(game_file, "pddl_domain", "grammar", "pddl_problem")
    if not game.get("solvable"):
        return None
    task_type = _read(game_file.with_name("traj_data.json"), "task_type")["task_type"]
    if task_type not in FAMILIES:
        return None
    goal = GOAL.search(game["grammar"])
    if goal is None or "UNKNOWN GOAL" in goal[1]:
        raise DataError(f"{game_file}: its grammar states no goal after '{GOAL_MARK}'. Write one in, or remove it.")
    trial = "/".join(game_file.parts[-4:-1])
    return {
        "data_source": f"alfworld_{split}",
        "prompt": [{"role": "user", "content": goal[1]}],
        "reward_model": {"style": "rule", "ground_truth": {"success": None}},
        "extra_info": {
            "index": index,
            "task_id": game_file.parent.name,
            "split": split,
            "task_type_raw": task_type,
            "task_family": FAMILIES[task_type],
            "goal_text": goal[1],
            "game_relative_path": f"{trial}/{GAME}",
            "trial_dir": trial,
        },
    }


def _read(path: Path, *text_keys: str) -> dict[str, Any]:
    remedy = "Download it again, or remove that trial's folder."
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read {path} as JSON ({error}). {remedy}") from error
    for key in text_keys:
        if not isinstance(content, dict) or not isinstance(content.get(key), str):
            raise DataError(f"{path} has no text under the key '{key}'. {remedy}")
    return content
