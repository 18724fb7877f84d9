"""Which tasks a run has held out and trained on, and whether its data is still what it was."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from agent_r1 import files
from agent_r1.data.held_out import Earlier, content_key, fingerprint
from agent_r1.errors import Notify
from agent_r1.runs.folder import DATA_FILE, RunFolder, run_of
from agent_r1.trajectory import Task

TRAINED_FILE = "trained_tasks.txt"


def _record(run: RunFolder) -> dict[str, Any]:
    file = run.path / DATA_FILE
    return json.loads(file.read_bytes()) if file.is_file() else {}


def held_out_by(run: RunFolder | None) -> Earlier:
    if run is None or not run.checkpoint_steps():
        return ()
    return _record(run).get("validation_keys", "by position")


def validation_changed(run: RunFolder) -> bool:
    return bool(_record(run).get("validation_changed"))


def record_data(run: RunFolder, train: Sequence[Task], val: Sequence[Task], resuming: bool, warn: Notify) -> None:
    before = _record(run) if resuming else {}
    now = {"training": fingerprint(train), "validation": fingerprint(val)}
    changed = [split for split in now if before.get(split, now[split]) != now[split]]
    if "training" in changed:
        warn("The training tasks have changed since this run began. This epoch may repeat or skip some.")
    if "validation" in changed:
        warn("The validation tasks have changed, so accuracies from now on cannot be compared with earlier ones.")
    # Those of earlier settings stay, so that a row that comes back is still held out.
    keys = sorted({*before.get("validation_keys", ()), *map(content_key, val)})
    is_changed = "validation" in changed or bool(before.get("validation_changed"))
    record = {"format_version": 1, **now, "validation_changed": is_changed, "validation_keys": keys}
    files.write_text(run.path / DATA_FILE, json.dumps(record))


def write_trained(checkpoint: Path, keys: set[str]) -> None:
    (checkpoint / TRAINED_FILE).write_text("\n".join(sorted(keys)), encoding="utf-8")


def trained_keys(model: Path, of_interest: Sequence[Task]) -> set[str]:
    """`model` is a checkpoint or its policy. For one that keeps no list, `of_interest` are sought in the rollouts."""
    for folder in (model, model.parent):
        if (folder / TRAINED_FILE).is_file():
            return set((folder / TRAINED_FILE).read_text(encoding="utf-8").split())
    run, found = run_of(model), set()
    questions = {content_key(task): task.instruction for task in of_interest if task.ground_truth is not None}
    for file in sorted(run.path.glob("rollouts/train_*.parquet")) if run else []:
        rows = pq.read_table(file, columns=["prompt_text"], filters=[("step_index", "=", 0)])
        prompts = "\0".join(rows["prompt_text"].unique().to_pylist())
        found |= {key for key, question in questions.items() if question and question in prompts}
    return found


def warn_of_leak(val: Sequence[Task], trained: set[str], who: str, warn: Notify) -> None:
    if leaked := [task for task in val if content_key(task) in trained]:
        warn(
            f"{who} on {len(leaked)} of these {len(val)} validation tasks, such as {leaked[0].id}, so its accuracy "
            "on them will be too high. Validate on other rows."
        )
