"""From rows to the training and validation tasks of a run."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.data.columns import is_blank, require_unicode, with_known_names
from agent_r1.data.demonstrations import DEMONSTRATION, from_conversation
from agent_r1.data.layouts import (
    READER_COLUMNS,
    VERL_COLUMNS,
    answer_in,
    prompt_messages,
    with_prompt,
    with_reward_inputs,
)
from agent_r1.data.sources import training_tables, validation_tables
from agent_r1.data.tables import Record, Table
from agent_r1.errors import DataError, Notify
from agent_r1.registry import load_object
from agent_r1.trajectory import Task

HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 500


def load_tasks(config: Config, notify: Notify) -> tuple[list[Task], list[Task]]:
    train = load_training_tasks(config, notify)
    val = _to_tasks(validation_tables(config, notify), config)
    trainer = config.trainer
    if not val and (trainer.val_only or trainer.val_before_train or trainer.test_freq > 0):
        train, val = _hold_out(train, config, notify)
    return train, _first(val, config.data.val_max_samples)


def load_training_tasks(config: Config, notify: Notify) -> list[Task]:
    """All of them, before any are held out."""
    return _to_tasks(training_tables(config, notify), config)


def load_validation_tasks(config: Config, notify: Notify) -> list[Task]:
    """What a run would validate on. The training tasks are read only if it has to be held out of them."""
    val = _to_tasks(validation_tables(config, notify), config)
    if not val:
        val = _hold_out(load_training_tasks(config, notify), config, notify)[1]
        notify(
            f"Warning: a run whose data.val_max_samples was below {len(val)} has trained on the rest of them. "
            "`agent-r1 eval RUN` takes a run's own."
        )
    return _first(val, config.data.val_max_samples)


def _first(tasks: list[Task], limit: int) -> list[Task]:
    return tasks[:limit] if limit > 0 else tasks


def _to_tasks(tables: Iterable[Table], config: Config) -> list[Task]:
    prepare = load_object(config.data.prepare_row) if config.data.prepare_row else None
    raw_columns, from_reader = config.data.raw_columns, config.task_reader.type is not None
    tasks = []
    for source, label, rows in tables:
        for place, row in rows:
            with row_errors(source, place):
                task_id = f"{label}:{place.split()[-1]}"
                if config.imitates and (shown := row if DEMONSTRATION in row else from_conversation(row)):
                    tasks.append(_to_task(task_id, with_reward_inputs(parse_structured(shown))))
                    continue
                row = parse_structured(row)
                is_plain = from_reader or not (raw_columns or prepare or "prompt" in row)
                row = with_prompt(with_known_names(row, READER_COLUMNS), raw_columns) if is_plain else row
                if not row.get("prompt"):
                    require_columns(row, raw_columns or ["prompt"])
                row = prepare(row, config.recipe) if prepare else row
                row = with_reward_inputs(row) if is_plain else row
                tasks.append(_to_task(task_id, row))
    return _with_own_ids(tasks) if from_reader else tasks


def _with_own_ids(tasks: list[Task]) -> list[Task]:
    """Rollouts are grouped by id, so a row's task_id replaces its place only where no other task has it."""
    own_ids = ["" if (given := task.metadata.get("task_id")) is None else str(given).strip() for task in tasks]
    uses = Counter([*own_ids, *(task.id for task in tasks)])
    return [replace(task, id=own) if own and uses[own] == 1 else task for task, own in zip(tasks, own_ids, strict=True)]


@contextmanager
def row_errors(source: str, place: str) -> Iterator[None]:
    """Report a ValueError as a fault of that row."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"{source}, {place}: {error}") from error


def require_columns(row: Record, columns: Sequence[str]) -> None:
    for column in columns:
        require_unicode(row.get(column), column)
        if is_blank(row.get(column)) or row[column] == []:
            problem = "is empty" if column in row else f"is missing (the row has: {', '.join(row)})"
            raise ValueError(f"the column '{column}' {problem}. Each row needs: {', '.join(columns)}.")


def parse_structured(row: Record) -> Record:
    """CSV files, and verl's `env_kwargs` column, hold lists and objects as JSON text."""
    row = {key: _from_json(key, value) if key in VERL_COLUMNS else value for key, value in row.items()}
    for key in ("reward_model", "extra_info", "env_kwargs"):
        if row.get(key) and not isinstance(row[key], dict):
            raise ValueError(f"the column '{key}' must hold an object with named fields, not {row[key]!r:.60}.")
    if row.get("reward_model"):
        row["reward_model"] = with_known_names(row["reward_model"], ["ground_truth"])
    return row


def _from_json(key: str, value: Any) -> Any:
    if is_blank(value):
        return value if value == "" else None
    if not isinstance(value, str) or not re.match(r'\s*\[( ?\{|\s*\{\s*")' if key == "prompt" else r"\s*\{", value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the column '{key}' is not valid JSON ({error}).") from error


def _to_task(task_id: str, row: Record) -> Task:
    ground_truth = row["reward_model"].get("ground_truth") if row.get("reward_model") else answer_in(row)
    return Task(task_id, prompt_messages(row["prompt"]), str(row.get("data_source") or "default"), ground_truth, row)


def _hold_out(tasks: list[Task], config: Config, notify: Notify) -> tuple[list[Task], list[Task]]:
    """The same rows for every seed. A repeat of a held-out task is not trained on either."""
    wanted = config.data.val_max_samples
    count = min(wanted if wanted > 0 else HELD_OUT_MOST, max(1, int(len(tasks) * HELD_OUT_SHARE)))
    val = random.Random(0).sample(tasks, count)
    held = {_content(task) for task in val}
    train = [task for task in tasks if _content(task) not in held]
    if not train:
        raise DataError("There are too few different tasks to hold some out for validation. Set data.val_files.")
    reason = "The task reader gives no validation tasks" if config.task_reader.type else "data.val_files is not set"
    notify(f"{reason}, so {len(val)} of the training rows are held out for validation.")
    return train, val


def _content(task: Task) -> str:
    """A question with a known answer is its prompt. Other tasks may share a prompt and differ in any column."""
    return repr(task.messages if task.ground_truth is not None and task.get("reward_model") else task.metadata)
