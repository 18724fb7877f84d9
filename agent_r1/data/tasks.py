"""From rows to the training and validation tasks of a run."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.columns import is_blank, require_unicode, with_known_names
from agent_r1.data.demonstrations import DEMONSTRATION, from_conversation
from agent_r1.data.held_out import Earlier, hold_out
from agent_r1.data.layouts import (
    AS_JSON,
    READER_COLUMNS,
    SEED,
    VERL_COLUMNS,
    answer_in,
    is_seed,
    with_prompt,
    with_reward_inputs,
)
from agent_r1.data.messages import prompt_messages
from agent_r1.data.nested import from_numpy
from agent_r1.data.oddities import task_rows, warn_of_empty_questions, warn_of_missing_answers
from agent_r1.data.sources import training_tables, validation_tables
from agent_r1.data.tables import Record, Table
from agent_r1.errors import ConfigError, DataError, Notify
from agent_r1.registry import load_object
from agent_r1.trajectory import Task

T = TypeVar("T")


def load_tasks(config: Config, notify: Notify, earlier: Earlier = ()) -> tuple[list[Task], list[Task]]:
    if config.task_sources:
        splits = _of_each_source(config, lambda own: load_tasks(own, notify, earlier))
        return _joined({name: train for name, (train, _) in splits.items()}), _joined(
            {name: val for name, (_, val) in splits.items()}
        )
    train = load_training_tasks(config, notify)
    val = _to_tasks(validation_tables(config, notify), config, notify)
    trainer = config.trainer
    if not val and (trainer.val_only or trainer.val_before_train or trainer.test_freq > 0):
        train, val = _hold_out(train, config, notify, earlier)
    return train, _first(val, config.data.val_max_samples)


def load_training_tasks(config: Config, notify: Notify) -> list[Task]:
    """All of them, before any are held out."""
    return _to_tasks(training_tables(config, notify), config, notify)


def load_validation_tasks(config: Config, notify: Notify, earlier: Earlier = ()) -> list[Task]:
    """What a run would validate on. The training tasks are read only if it has to be held out of them."""
    if config.task_sources:
        return _joined(_of_each_source(config, lambda own: load_validation_tasks(own, notify, earlier)))
    val = _to_tasks(validation_tables(config, notify), config, notify)
    if not val:
        val = _hold_out(load_training_tasks(config, notify), config, notify, earlier)[1]
    return _first(val, config.data.val_max_samples)


def _of_each_source(config: Config, load: Callable[[Config], T]) -> dict[str, T]:
    loaded = {}
    for name, own in by_source(config).items():
        try:
            loaded[name] = load(own)
        except (ConfigError, DataError) as error:
            raise type(error)(f"In the task source '{name}': {error}") from error
    return loaded


def _joined(tasks: dict[str, list[Task]]) -> list[Task]:
    return [replace(task, id=f"{name}/{task.id}", source=name) for name, own in tasks.items() for task in own]


def _first(tasks: list[Task], limit: int) -> list[Task]:
    return tasks[:limit] if limit > 0 else tasks


def _to_tasks(tables: Iterable[Table], config: Config, notify: Notify) -> list[Task]:
    prepare = load_object(config.data.prepare_row) if config.data.prepare_row else None
    tasks = []
    for table in tables:
        placed = []
        for place, row in task_rows(table, notify):
            with row_errors(table.source, place):
                placed.append((place, _to_task(f"{table.label}:{place.split()[-1]}", _laid_out(row, prepare, config))))
        warn_of_empty_questions(table.source, placed, notify)
        if not config.imitates:
            warn_of_missing_answers(table.source, placed, notify)
        tasks += [task for _, task in placed]
    return _with_own_ids(tasks) if config.task_reader.type else tasks


def _laid_out(row: Record, prepare: Callable[..., Record] | None, config: Config) -> Record:
    if config.imitates and (shown := row if DEMONSTRATION in row else from_conversation(row)):
        return with_reward_inputs(parse_structured(shown))
    row, raw_columns = parse_structured(row), config.data.raw_columns
    is_plain = config.task_reader.type or not (raw_columns or prepare or row.get("prompt"))
    row = with_prompt(with_known_names(row, READER_COLUMNS), raw_columns) if is_plain else row
    if not row.get("prompt") and (raw_columns or not is_seed(row)):
        require_columns(row, raw_columns or ["prompt"])
    row = from_numpy(prepare(row, config.recipe)) if prepare else row
    if not row.get("prompt"):
        if not is_seed(row):
            require_columns(row, ["prompt"])
        # random.Random("7") is not random.Random(7).
        if whole := re.fullmatch(r"(-?[0-9]+)(\.0+)?", str(row.get(SEED))):
            row = row | {SEED: int(whole[1])}
    return with_reward_inputs(row) if is_plain else row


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
    if isinstance(row.get("prompt"), list):
        row["prompt"] = prompt_messages(row["prompt"])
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
        raise ValueError(f"the column '{key}' is not valid JSON ({error}). {AS_JSON}") from error


def _to_task(task_id: str, row: Record) -> Task:
    ground_truth = row["reward_model"].get("ground_truth") if row.get("reward_model") else answer_in(row)
    messages = prompt_messages(row.get("prompt") or [])
    return Task(task_id, messages, str(row.get("data_source") or "default"), ground_truth, row)


def _hold_out(tasks: list[Task], config: Config, notify: Notify, earlier: Earlier) -> tuple[list[Task], list[Task]]:
    train, val = hold_out(tasks, config.data.val_max_samples, earlier)
    if not train:
        raise DataError("There are too few different tasks to hold some out for validation. Set data.val_files.")
    reason = "The task reader gives no validation tasks" if config.task_reader.type else "data.val_files is not set"
    notify(f"{reason}, so {len(val)} of the training rows are held out for validation.")
    return train, val
