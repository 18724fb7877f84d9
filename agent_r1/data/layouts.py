"""The rows that task readers accept, brought into verl's layout."""

import json
import re
from collections.abc import Sequence
from typing import Any

from agent_r1.data.columns import is_blank, known_name
from agent_r1.data.messages import prompt_messages
from agent_r1.data.tables import Record
from agent_r1.trajectory import Message

VERL_COLUMNS = ("prompt", "data_source", "reward_model", "extra_info", "agent_name", "env_kwargs", "ability")
ANSWER_COLUMNS = ("ground_truth", "answer")
READER_COLUMNS = ("main_query", "init_messages", "task_id", "metadata", "question", *ANSWER_COLUMNS)
TEXT_COLUMNS = ("prompt", "main_query", "question", "system", "task_id", "data_source")
SEED = "seed"
AS_JSON = "From Python, write such cells with json.dumps."


def with_prompt(row: Record, raw_columns: Sequence[str]) -> Record:
    """The fields of `metadata` become columns. A recipe's raw row is left for the recipe to word."""
    metadata = structured_cell(row, "metadata", dict, "an object with named fields")
    history = structured_cell(row, "init_messages", list, "a list of {role, content}")
    row = row | {key: value for key, value in (("metadata", metadata), ("init_messages", history)) if key in row}
    row |= {key: value for key, value in metadata.items() if key not in VERL_COLUMNS and is_blank(row.get(key))}
    if row.get("prompt"):
        return row
    query = _text(row, "main_query") or ("" if raw_columns and not history else _text(row, "question"))
    if query or history:
        return row | {"prompt": _conversation(history, query)}
    if not raw_columns and not is_seed(row):
        raise ValueError(
            f"the row asks nothing (it has: {', '.join(row)}). "
            "Fill one of main_query, question, init_messages and prompt, or choose the recipe that reads such rows. "
            "A task that its flow or environment words needs a seed or env_kwargs."
        )
    return row


def is_seed(row: Record) -> bool:
    """Such a row needs no prompt: its flow or environment makes one."""
    fields = {**(row.get("extra_info") or {}), **row}
    seeds = (value for name, value in fields.items() if re.split("[ _-]", name.lower())[-1] == SEED)
    return bool(row.get("env_kwargs")) or not all(map(is_blank, seeds))


def answer_in(row: Record) -> Any:
    keys = (key for column in ANSWER_COLUMNS for key in (column, *row) if known_name(key, (column,)))
    return next((row[key] for key in keys if not is_blank(row.get(key))), None)


def with_reward_inputs(row: Record) -> Record:
    """A reward function sees only `ground_truth` and `extra_info`, so they default to the answer and the columns."""
    defaults: Record = {"extra_info": {key: value for key, value in row.items() if key not in VERL_COLUMNS}}
    if (answer := answer_in(row)) is not None:
        defaults["reward_model"] = {"ground_truth": answer}
    return row | {key: value for key, value in defaults.items() if not row.get(key)}


def _conversation(history: list[Any], query: str) -> list[Message]:
    history = prompt_messages(history, "init_messages")
    already_asked = history and (history[-1]["role"], history[-1]["content"]) == ("user", query)
    return [*history, {"role": "user", "content": query}] if query and not already_asked else history


def _text(row: Record, column: str) -> str:
    value = row.get(column)
    if isinstance(value, list | dict):
        raise ValueError(f"the column '{column}' must hold text, not {value!r:.60}.")
    return "" if is_blank(value) else str(value)


def structured_cell(row: Record, column: str, kind: type, description: str) -> Any:
    """A list or an object, which a CSV file holds as JSON text."""
    value = row.get(column)
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"the column '{column}' must hold {description}, but is not JSON ({error}). {AS_JSON}"
            ) from None
    if not is_blank(value) and not isinstance(value, kind):
        raise ValueError(f"the column '{column}' must hold {description}, not {value!r:.60}.")
    return kind() if is_blank(value) else value
