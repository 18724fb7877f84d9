"""Opening a run folder of format version 1, which has no manifest."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from agent_r1.config import runtime_objects
from agent_r1.config.effects import effective
from agent_r1.config.keys import flatten
from agent_r1.config.yaml_files import read_yaml
from agent_r1.data import version_1
from agent_r1.runs.manifest import TOOL_FORMAT, Manifest
from agent_r1.runs.weights import POLICY
from agent_r1.trajectory import Task


def manifest_of_version_1(folder: Path) -> Manifest:
    """Its code and weights are unknown, so the first resume takes them as it finds them."""
    settings = flatten(read_yaml(folder / "config.yaml"))
    description, data = (_read(folder / name) for name in ("run.json", "data.json"))
    settings = {key: _with_new_names(value) for key, value in settings.items()}
    settings.setdefault(TOOL_FORMAT, "hermes")
    # 0 was the default, which now follows the reward's scale.
    settings |= {key: None for key, value in settings.items() if key.endswith(".policy_error_reward") and value == 0}
    if (model := description.get("identity", {}).get(POLICY, "").partition(" with lora")[0]) and not Path(
        settings[POLICY]
    ).parts.count("best"):
        settings[POLICY] = model  # In full, where config.yaml has it as it was typed.
    on_recipe = settings["algorithm.adv_estimator"] == "imitation" and bool(settings.get("data.default_rows"))
    return Manifest(
        effective(settings),
        settings["trainer.nnodes"] * settings["trainer.n_gpus_per_node"] if settings["backend"] == "verl" else 1,
        copies={POLICY: description["start"]} if description.get("start") else {},
        inherits_tool_format=True,
        held_out=data.get("validation_keys", []),
        held_out_by_position=None if data else settings["data.val_max_samples"],
        validates_on_recipe=on_recipe,
    )


def _with_new_names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_new_names, value))
    return value.replace("agent_r1.given", runtime_objects.__name__) if isinstance(value, str) else value


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def trained_on_other_tasks(folder: Path, tasks: Sequence[Task]) -> bool:
    """Whether none of the tasks of its last batch is among these."""
    files = sorted(folder.glob("rollouts/train_*.parquet"))
    if not files or "task_key" not in pq.read_schema(files[-1]).names:
        return False
    keys = version_1.old_keys(pq.read_table(files[-1], columns=["task_key"])["task_key"].to_pylist())
    return bool(keys) and not any(version_1.is_among(task, keys) for task in tasks)


def first_prompts(folder: Path) -> str:
    """Those that it trained on, for checkpoints that list no tasks."""
    files = sorted(folder.glob("rollouts/train_*.parquet"))
    tables = (pq.read_table(file, columns=["prompt_text"], filters=[("step_index", "=", 0)]) for file in files)
    return "\0".join({prompt for table in tables for prompt in table["prompt_text"].unique().to_pylist()})
