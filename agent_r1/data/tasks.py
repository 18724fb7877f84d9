"""Converting the rows of task tables to `Task` objects."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.content import shows_images
from agent_r1.data.attachments import SANDBOX_FILES, Attachments
from agent_r1.data.columns import is_blank, require_unicode, with_known_names
from agent_r1.data.data_warnings import check_answers, require_questions, task_rows
from agent_r1.data.demonstrations import DEMONSTRATION, from_conversation
from agent_r1.data.digests import digest, rows_digest
from agent_r1.data.layouts import (
    AS_JSON,
    KEY_COLUMN,
    READER_COLUMNS,
    SEED,
    VERL_COLUMNS,
    is_seed,
    with_prompt,
    with_reward_inputs,
)
from agent_r1.data.messages import prompt_messages
from agent_r1.data.nested import from_numpy
from agent_r1.data.sources import recipe_table, training_tables, validation_tables
from agent_r1.data.tables import Record, Table
from agent_r1.errors import ConfigError, DataError, Notify
from agent_r1.registry import load_object
from agent_r1.trajectory import Task


@dataclass(frozen=True)
class TaskList:
    tasks: list[Task]
    digest: str
    """The digest of the rows as they were read."""


def load_training_tasks(config: Config, notify: Notify) -> list[Task]:
    """All training tasks, before any are held out for validation."""
    return read_tasks("train", config, notify).tasks


def read_tasks(split: str, config: Config, notify: Notify, source: str = "") -> TaskList:
    """Read the tasks of a split: "train", "val", or "recipe" for the recipe's own validation tasks."""
    try:
        if split == "recipe":
            tables = [recipe_table("val", config)]
        else:
            tables = (training_tables if split == "train" else validation_tables)(config, notify)
        beside = [Attachments(table.source, config.data.fetch_images) for table in tables]
        tables = list(map(_with_files, tables, beside))
        digests = [rows_digest([row for _, row in table.rows]) for table in tables]
        tasks = _to_tasks(
            zip(tables, beside, strict=True),
            config,
            notify,
            may_be_tasks=split != "train" or bool(config.data.demonstrator),
        )
    except (ConfigError, DataError) as error:
        if source:
            raise type(error)(f"In the task source '{source}': {error}") from error
        raise
    tasks = [replace(task, id=f"{source}/{task.id}", source=source) for task in tasks] if source else tasks
    return TaskList(tasks, digest([*digests, *(key for each in beside for key in each.image_keys)]))


def _with_files(table: Table, attachments: Attachments) -> Table:
    if not any(SANDBOX_FILES in row for _, row in table.rows):
        return table
    rows = []
    for place, row in table.rows:
        with row_errors(table.source, place):
            rows.append((place, attachments.added_to(row)))
    return Table(table.source, table.label, rows)


def _to_tasks(
    tables: Iterable[tuple[Table, Attachments]], config: Config, notify: Notify, may_be_tasks: bool
) -> list[Task]:
    prepare = load_object(config.data.prepare_row) if config.data.prepare_row else None
    tasks, imitates = [], config.imitates
    for table, attachments in tables:
        placed = []
        for place, row in task_rows(table, notify):
            with row_errors(table.source, place):
                shown = imitates and (
                    row if DEMONSTRATION in row else from_conversation(row, may_be_tasks, attachments)
                )
                row = parse_structured(shown) if shown else _with_images(_laid_out(row, prepare, config), attachments)
                row = with_reward_inputs(row)
                placed.append((place, _to_task(f"{table.label}:{place.split()[-1]}", row)))
        require_questions(table.source, placed)
        if not imitates:
            check_answers(table.source, placed, notify)
        tasks += [task for _, task in placed]
    return _with_own_ids(tasks) if config.task_reader.type else tasks


def _laid_out(row: Record, prepare: Callable[..., Record] | None, config: Config) -> Record:
    row, raw_columns = parse_structured(row), config.data.raw_columns
    if config.task_reader.type or not (raw_columns or prepare or row.get("prompt")):
        row = with_known_names(row, READER_COLUMNS)
    row = with_prompt(row, raw_columns)
    if not row.get("prompt") and (raw_columns or not is_seed(row)):
        require_columns(row, raw_columns or ["prompt"])
    row = _prepared(row, prepare, config) if prepare else row
    if not row.get("prompt"):
        if not is_seed(row):
            require_columns(row, ["prompt"])
        # random.Random("7") is not random.Random(7).
        if whole := re.fullmatch(r"(-?[0-9]+)(\.0+)?", str(row.get(SEED))):
            row = row | {SEED: int(whole[1])}
    return row


def _with_images(row: Record, attachments: Attachments) -> Record:
    if not attachments.may_show_images(row):
        return row
    row, messages = attachments.with_images(row, prompt_messages(row.get("prompt") or []))
    return row | {"prompt": messages} if shows_images(messages) else row


def _prepared(row: Record, prepare: Callable[..., Record], config: Config) -> Record:
    """The row after the recipe's `prepare_row`. A `task_key` in the row wins over the recipe's."""
    own = {} if is_blank(row.get(KEY_COLUMN)) else {KEY_COLUMN: row[KEY_COLUMN]}
    return from_numpy(prepare(row, config.recipe)) | own


def _with_own_ids(tasks: list[Task]) -> list[Task]:
    """The tasks with their row's `task_id` as their id, where that is unique: rollouts are grouped by id."""
    own_ids = ["" if (given := task.metadata.get("task_id")) is None else str(given).strip() for task in tasks]
    uses = Counter([*own_ids, *(task.id for task in tasks)])
    return [replace(task, id=own) if own and uses[own] == 1 else task for task, own in zip(tasks, own_ids, strict=True)]


@contextmanager
def row_errors(source: str, place: str) -> Iterator[None]:
    """A context in which a ValueError becomes a DataError that names the file and the row."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"{source}, {place}: {error}") from error


def require_columns(row: Record, columns: Sequence[str]) -> None:
    """Raise a ValueError that names the columns which the row lacks."""
    for column in columns:
        require_unicode(row.get(column), column)
        if is_blank(row.get(column)) or row[column] == []:
            problem = "is empty" if column in row else f"is missing (the row has: {', '.join(row)})"
            raise ValueError(f"the column '{column}' {problem}. Each row needs: {', '.join(columns)}.")


def parse_structured(row: Record) -> Record:
    """The row with its lists and objects decoded, which CSV files and verl's `env_kwargs` hold as JSON text."""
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
    ground_truth = (row.get("reward_model") or {}).get("ground_truth")
    messages = prompt_messages(row.get("prompt") or [])
    return Task(task_id, messages, str(row.get("data_source") or "default"), ground_truth, row)
