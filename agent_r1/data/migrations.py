"""Opening what earlier releases stored. A run folder of version 1 has no manifest, and knows tasks by other keys."""

import hashlib
import json
import random
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from safetensors import SafetensorError, safe_open

from agent_r1.config import runtime_objects
from agent_r1.config.effects import effective
from agent_r1.config.keys import flatten
from agent_r1.config.yaml_files import read_yaml
from agent_r1.data.columns import known_name
from agent_r1.data.identity import STORED_KEY, task_key
from agent_r1.data.layouts import KEY_COLUMN, READER_COLUMNS
from agent_r1.trajectory import Task

POLICY, TOOL_FORMAT = "actor_rollout_ref.model.path", "actor_rollout_ref.model.tool_format"
UNKNOWN = "unknown"
"""The prefix of the task key of an episode whose rollout file stores none."""


def manifest_of_version_1(folder: Path) -> dict[str, Any]:
    """The manifest's fields for a version 1 run folder. Code and weights are unknown, so the first resume sets them."""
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
    return {
        "settings": effective(settings),
        "ranks": settings["trainer.nnodes"] * settings["trainer.n_gpus_per_node"]
        if settings["backend"] == "verl"
        else 1,
        "copies": {POLICY: description["start"]} if description.get("start") else {},
        "inherits_tool_format": True,
        "held_out": data.get("validation_keys", []),
        "held_out_by_position": None if data else settings["data.val_max_samples"],
        "validates_on_recipe": on_recipe,
    }


def _with_new_names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_new_names, value))
    return value.replace("agent_r1.given", runtime_objects.__name__) if isinstance(value, str) else value


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def trained_on_other_tasks(folder: Path, tasks: Sequence[Task]) -> bool:
    """Whether none of the tasks of the run's last batch is among `tasks`."""
    files = sorted(folder.glob("rollouts/train_*.parquet"))
    if not files or "task_key" not in pq.read_schema(files[-1]).names:
        return False
    keys = old_keys(pq.read_table(files[-1], columns=["task_key"])["task_key"].to_pylist())
    return bool(keys) and not any(is_among(task, keys) for task in tasks)


def first_prompts(folder: Path) -> str:
    """The first prompts of a run's training episodes, joined by NULs. They stand in for a missing list of tasks."""
    files = sorted(folder.glob("rollouts/train_*.parquet"))
    tables = (pq.read_table(file, columns=["prompt_text"], filters=[("step_index", "=", 0)]) for file in files)
    return "\0".join({prompt for table in tables for prompt in table["prompt_text"].unique().to_pylist()})


def old_keys(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if "-" not in key}


def is_among(task: Task, keys: Collection[str]) -> bool:
    return bool(keys) and any(key in keys for key in _possible_keys(task))


def _possible_keys(task: Task) -> Iterator[str]:
    """The version 1 keys that a task may have had: that of its prompt, or of its row before defaults were added."""
    yield _key([task.messages, task.get("env_kwargs") or None])
    row = task.metadata
    copied = {*(row["metadata"] if isinstance(row.get("metadata"), dict) else ())}
    copied |= {known for name in row if (known := known_name(str(name), READER_COLUMNS)) and known != name}
    for added in product(*([set(), names] for names in ({"extra_info"}, {"reward_model"}, copied) if names)):
        left_out = {KEY_COLUMN}.union(*added)
        yield _key({name: value for name, value in row.items() if name not in left_out})


def _key(content: object) -> str:
    try:
        text = json.dumps(content, sort_keys=True, default=str)
    except TypeError:
        return ""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def was_asked(task: Task, prompts: str) -> bool:
    """Whether the task's question occurs in `prompts`. Never for a task without an answer: many may share its text."""
    question = task.instruction if prompts and task.ground_truth is not None else ""
    return bool(question and question in prompts and re.search(rf"(?<!\w){re.escape(question)}(?!\w)", prompts))


def held_out_by_position(tasks: list[Task], cap: int) -> list[Task]:
    return random.Random(0).sample(tasks, min(cap if cap > 0 else 500, max(1, len(tasks) // 10)))


def give_keys(episodes: Sequence[Task], tasks: Sequence[Task]) -> None:
    """Give episodes with version 1 keys the current key of their task, if it is among `tasks`. Works in place."""
    if not (old := [each for each in episodes if "-" not in each.get(STORED_KEY, "-")]):
        return
    by_old_key = {key: task for task in tasks for key in _possible_keys(task)}
    for episode in old:
        found = by_old_key.get(episode[STORED_KEY])
        if episode[STORED_KEY].startswith(UNKNOWN):
            found = next((task for task in tasks if was_asked(task, episode.instruction)), None)
        if found:
            episode.metadata[STORED_KEY] = task_key(found)


def adapts_experts(policy: Path) -> bool:
    """Whether a LoRA adapter covers a MoE model's routers or fused experts, as `all-linear` did in older releases."""
    if not (file := policy / "adapter_model.safetensors").is_file():
        return False
    with suppress(SafetensorError), safe_open(file, "numpy") as tensors:
        if any(re.search(r"\.(gate|router|shared_expert_gate)\.", name) for name in tensors.keys()):  # noqa: SIM118
            return True
    return bool(_read(policy / "adapter_config.json").get("target_parameters"))
