"""Converting every supported row layout to verl's, so that a row means the same in each."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from agent_r1.chat import hermes
from agent_r1.content import text_of
from agent_r1.data.columns import is_blank, known_name
from agent_r1.data.messages import prompt_messages
from agent_r1.data.tables import Record
from agent_r1.trajectory import Message

VERL_COLUMNS = ("prompt", "data_source", "reward_model", "extra_info", "agent_name", "env_kwargs", "ability")
"""The columns of verl's task files."""
ANSWER_COLUMNS = ("ground_truth", "answer")
READER_COLUMNS = ("main_query", "init_messages", "task_id", "metadata", "question", *ANSWER_COLUMNS)
CONVERSATION_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "main_query", "question", "init_messages", *CONVERSATION_COLUMNS)
KEY_COLUMN = "task_key"
NOT_EXTRA = frozenset((*VERL_COLUMNS, KEY_COLUMN))
TEXT_COLUMNS = ("prompt", "main_query", "question", "system", "task_id", "data_source")
SEED = "seed"
AS_JSON = "From Python, write such cells with json.dumps."


def with_prompt(row: Record, raw_columns: Sequence[str]) -> Record:
    """The row with a `prompt` built from its other columns, and with the fields of `metadata` as columns.

    A recipe's raw row gets none: the recipe writes its prompt.
    """
    for name, known in _other_spellings(tuple(row)):
        row = {known: row[name]} | row
    if "metadata" in row:
        row = _with_metadata(row)
    if row.get("prompt"):
        return row
    history = structured_cell(row, "init_messages", list, "a list of {role, content}")
    row = row | {"init_messages": history} if "init_messages" in row else row
    query = _text(row, "main_query") or ("" if raw_columns and not history else _text(row, "question"))
    if query or history:
        return row | {"prompt": _conversation(history, query)}
    column = next((name for name in CONVERSATION_COLUMNS if name not in raw_columns and row.get(name)), None)
    if column:
        messages = prompt_messages(structured_cell(row, column, list, "a list of {role, content}"), column)
        return row | {"prompt": with_system_message(_unanswered(messages, column), row)}
    if not raw_columns and not is_seed(row):
        raise ValueError(
            f"the row asks nothing (it has: {', '.join(row)}). "
            "Fill one of prompt, messages, question, main_query and init_messages, or choose the recipe that reads "
            "such rows. A task that its flow or environment words needs a seed or env_kwargs."
        )
    return row


@lru_cache(maxsize=64)
def _other_spellings(columns: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs of a column's name in the file and the known name that it spells, such as ("Task ID", "task_id")."""
    names = ((name, known_name(name, (*READER_COLUMNS, *CONVERSATION_COLUMNS, KEY_COLUMN))) for name in columns)
    return [(name, known) for name, known in names if known and known not in columns]


def _with_metadata(row: Record) -> Record:
    given = row["metadata"]
    if row.get("prompt") and not (isinstance(given, dict) or str(given).lstrip().startswith('{"')):
        return row
    metadata = structured_cell(row, "metadata", dict, "an object with named fields")
    fields = {key: value for key, value in metadata.items() if key not in VERL_COLUMNS and is_blank(row.get(key))}
    return row | fields | {"metadata": metadata}


def _unanswered(messages: list[Message], column: str) -> list[Message]:
    """The conversation, cut after its last question if it ends in a reply, which would give the answer away."""
    if messages and messages[-1]["role"] != "assistant":
        return messages
    questions = [
        at
        for at, message in enumerate(messages)
        if message["role"] == "user" and not hermes.read_results(text_of(message["content"]))
    ]
    if not questions:
        raise ValueError(f"the column '{column}' holds no message of the user. Give it a question.")
    return messages[: questions[-1] + 1]


def with_system_message(messages: list[Message], row: Record) -> list[Message]:
    """The messages with the row's `system` column, as ShareGPT has it, in front, unless they have a system message."""
    if messages and not is_blank(row.get("system")) and messages[0]["role"] != "system":
        return [{"role": "system", "content": str(row["system"])}, *messages]
    return messages


def is_seed(row: Record) -> bool:
    """Whether the row has a seed or `env_kwargs`. It then needs no prompt: its flow or environment makes one."""
    fields = {**(row.get("extra_info") or {}), **row}
    seeds = (value for name, value in fields.items() if re.split("[ _-]", name.lower())[-1] == SEED)
    return bool(row.get("env_kwargs")) or not all(map(is_blank, seeds))


def with_reward_inputs(row: Record) -> Record:
    """The row with defaults for what a reward function sees: the answer as `ground_truth`, columns as `extra_info`."""
    defaults: Record = {}
    if not row.get("extra_info"):
        defaults["extra_info"] = {key: value for key, value in row.items() if key not in NOT_EXTRA}
    if "ground_truth" not in (own := row.get("reward_model") or {}):
        answer = next((row[name] for name in _answer_columns(tuple(row)) if not is_blank(row[name])), None)
        defaults |= {} if answer is None else {"reward_model": own | {"ground_truth": answer}}
    return row | defaults


@lru_cache(maxsize=64)
def _answer_columns(columns: tuple[str, ...]) -> list[str]:
    return [
        name for known in ANSWER_COLUMNS for name in (known, *columns) if name in columns and known_name(name, (known,))
    ]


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
    """A cell as a list or a dict, which a CSV file holds as text."""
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
