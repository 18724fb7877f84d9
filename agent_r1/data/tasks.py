"""From rows to the training and validation tasks of a run."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.data.tables import Located, Record, read_rows
from agent_r1.errors import ConfigError, DataError
from agent_r1.registry import load_object
from agent_r1.trajectory import Message, Task

VERL_COLUMNS = ("prompt", "data_source", "reward_model", "extra_info", "agent_name", "env_kwargs", "ability")
HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 500


def load_tasks(config: Config, notify: Callable[[str], None]) -> tuple[list[Task], list[Task]]:
    data = config.data
    train = _load_split("train", data.train_files, config)
    if data.val_files or not data.train_files:
        val = _load_split("val", data.val_files, config)
    elif config.trainer.val_only or config.trainer.val_before_train or config.trainer.test_freq > 0:
        train, val = _hold_out(train, data.val_max_samples)
        notify(f"data.val_files is not set, so {len(val)} of the training rows are held out for validation.")
    else:
        val = []
    return train, val[: data.val_max_samples] if data.val_max_samples > 0 else val


def _load_split(split: str, files: Sequence[str], config: Config) -> list[Task]:
    if not files:
        if config.data.default_rows is None:
            raise ConfigError("There are no tasks. Choose a recipe (recipe=countdown), or set data.train_files.")
        rows = load_object(config.data.default_rows)(split, config.recipe)
        return _to_tasks(((f"row {number}", row) for number, row in enumerate(rows, 1)), split, split, config)
    tasks: list[Task] = []
    paths = [Path(file).expanduser() for file in files]
    for number, path in enumerate(paths, 1):
        label = path.name if [other.name for other in paths].count(path.name) == 1 else f"{path.name}({number})"
        tasks += _to_tasks(read_rows(path, [*config.data.raw_columns, *VERL_COLUMNS]), str(path), label, config)
    return tasks


def _to_tasks(rows: Iterable[Located], source: str, label: str, config: Config) -> list[Task]:
    prepare = load_object(config.data.prepare_row) if config.data.prepare_row else None
    tasks = []
    for place, row in rows:
        with row_errors(source, place):
            row = parse_structured(row)
            if not row.get("prompt"):
                require_columns(row, config.data.raw_columns or ["prompt"])
            row = prepare(row, config.recipe) if prepare else row
            tasks.append(_to_task(f"{label}:{place.split()[-1]}", row))
    return tasks


@contextmanager
def row_errors(source: str, place: str) -> Iterator[None]:
    """Report a ValueError as a fault of that row."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"{source}, {place}: {error}") from error


def require_columns(row: Record, columns: Sequence[str]) -> None:
    for column in columns:
        if row.get(column) in (None, "", []):
            problem = "is empty" if column in row else f"is missing (the row has: {', '.join(row)})"
            raise ValueError(f"the column '{column}' {problem}. Each row needs: {', '.join(columns)}.")


def parse_structured(row: Record) -> Record:
    """CSV files, and verl's `env_kwargs` column, hold lists and objects as JSON text."""
    row = {key: _from_json(key, value) if key in VERL_COLUMNS else value for key, value in row.items()}
    for key in ("reward_model", "extra_info", "env_kwargs"):
        if row.get(key) and not isinstance(row[key], dict):
            raise ValueError(f"the column '{key}' must hold an object with named fields, not {row[key]!r:.60}.")
    return row


def _from_json(key: str, value: Any) -> Any:
    holds_json = ("[{", "[ {") if key == "prompt" else "{"
    if not isinstance(value, str) or not value.lstrip().startswith(holds_json):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"the column '{key}' is not valid JSON ({error}).") from error


def _to_task(task_id: str, row: Record) -> Task:
    ground_truth = (row.get("reward_model") or {}).get("ground_truth")
    return Task(task_id, _messages(row["prompt"]), str(row.get("data_source") or "default"), ground_truth, row)


def _messages(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt):
        return prompt
    raise ValueError(f"the column 'prompt' must be text or a list of {{role, content}}, not {prompt!r:.60}.")


def _hold_out(tasks: list[Task], wanted: int) -> tuple[list[Task], list[Task]]:
    """The same rows for every seed. A repeat of a held-out task is not trained on either."""
    count = min(wanted if wanted > 0 else HELD_OUT_MOST, max(1, int(len(tasks) * HELD_OUT_SHARE)))
    val = random.Random(0).sample(tasks, count)
    held = {_content(task) for task in val}
    train = [task for task in tasks if _content(task) not in held]
    if not train:
        raise DataError("There are too few different tasks to hold some out for validation. Set data.val_files.")
    return train, val


def _content(task: Task) -> str:
    """A question with a known answer is its prompt. Other tasks may share a prompt and differ in any column."""
    return repr(task.metadata if task.ground_truth is None else task.messages)
