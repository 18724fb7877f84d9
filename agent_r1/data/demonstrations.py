"""Demonstrations as tasks: conversations in a file, and the successful episodes of a run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.chat import hermes
from agent_r1.config.schema import Config
from agent_r1.data.columns import is_blank, require_unicode, with_known_names
from agent_r1.data.layouts import ROLES, structured_cell
from agent_r1.data.tables import Located, Record
from agent_r1.errors import DataError
from agent_r1.trajectory import Message, Task

CONVERSATION_COLUMNS = ("messages", "conversations")
DEMONSTRATION = "demonstration"
"""The column of a task that holds its shown steps."""
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
STEP_COLUMNS = ["episode_id", "prompt_ids", "response_ids", "response_mask", "prompt_text", "response_text"]


@dataclass(frozen=True)
class Said:
    messages: list[Message]
    reply: Message
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Sampled:
    prompt_ids: np.ndarray
    response_ids: np.ndarray
    response_mask: list[int] | None
    prompt_end: str
    """As text, by which another tokenizer shows."""


def is_demonstration(task: Task) -> bool:
    steps = task.get(DEMONSTRATION)
    return isinstance(steps, list) and bool(steps) and isinstance(steps[0], Said | Sampled)


def is_playable(task: Task, config: Config) -> bool:
    """A held-out demonstration is played too if its row says which answer is right."""
    return not is_demonstration(task) or (task.ground_truth is not None and not config.plays_without_reward)


def from_conversation(row: Record) -> Record | None:
    """The row with its steps, and with the messages before the first reply as its prompt."""
    row = with_known_names(row, (*CONVERSATION_COLUMNS, "tools", "system"))
    column = next((name for name in CONVERSATION_COLUMNS if not is_blank(row.get(name))), None)
    if column is None:
        return None
    messages = [_message(each) for each in structured_cell(row, column, list, "a list of {role, content}")]
    if not is_blank(row.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": str(row["system"])})
    tools = [_tool(each) for each in structured_cell(row, "tools", list, "a list of tools")] or None
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or not replies[0]:
        raise ValueError(f"the column '{column}' needs a question, and then an assistant's reply to imitate.")
    steps = [Said(messages[:at], messages[at], tools) for at in replies if messages[at].pop("weight", 1)]
    if not steps:
        raise ValueError("every reply has the weight 0, so there is nothing to imitate. Remove the row.")
    return row | {"prompt": messages[: replies[0]], DEMONSTRATION: steps}


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"a message must have a role and a content, but is {given!r:.60}.")
    message = {
        key: value
        for key, value in with_known_names(given, ("role", "content", "from", "value")).items()
        if value is not None
    }
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    role, content = SHAREGPT_ROLES.get(speaker, speaker), message.pop("value", message.get("content", ""))
    if role not in ROLES:
        raise ValueError(f"a message has the role {speaker!r:.30}. Use: {', '.join([*ROLES, *SHAREGPT_ROLES])}.")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message has a part that is not text. Only text is supported.")
        content = "\n".join(part["text"] for part in content)
    require_unicode(content, "messages")
    message |= {"role": role.replace("developer", "system"), "content": str(content)}
    if speaker == "function_call":
        calls = json.loads(content)
        message |= {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(each) for each in calls]
    return message


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else {}
    arguments = function.get("arguments") or {}
    # Parquet gives every call the arguments of all calls, as nulls.
    arguments = json.loads(arguments) if isinstance(arguments, str) else _without_nulls(arguments)
    (call,) = hermes.read_calls({"name": function.get("name"), "arguments": arguments})
    if isinstance(call, hermes.MalformedCall):
        raise ValueError(f"{call.problem}: {given!r:.80}.")
    return {"id": given.get("id"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _tool(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"a tool must be a JSON schema with a name, but is {given!r:.60}.")
    return _without_nulls(given if "function" in given else {"type": "function", "function": given})


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "default"}


def successes(run: Path) -> list[Located]:
    """Of a training run, only what it trained on: its validation tasks must stay unseen."""
    kind = "val" if (run / "report.json").is_file() else "train"
    found: dict[int, Located] = {}
    for path in sorted(run.glob(f"rollouts/{kind}_*.parquet")):
        for episode, steps in _correct_episodes(path):
            if shown := [each for step in steps if (each := _shown(step, kind == "val", path))]:
                row = {"prompt": steps[0]["prompt_text"] or "", DEMONSTRATION: shown}
                content = hash(tuple((step["prompt_text"], step["response_text"]) for step in steps))
                found.setdefault(content, (f"episode {path.stem}/{episode.replace(' ', '_')}", row))
    if not found:
        raise DataError(f"{run} holds no successful episode to imitate. Play more tasks, or with a stronger model.")
    return list(found.values())


def _correct_episodes(path: Path) -> Iterator[tuple[str, list[Record]]]:
    try:
        columns = [*STEP_COLUMNS, *({"request"} & set(pq.read_schema(path).names))]
        steps = pq.read_table(path, columns=columns, filters=[("is_correct", "==", True)]).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as rollouts ({error}). Restore the file, or remove it.") from error
    return ((episode, list(own)) for episode, own in groupby(steps, itemgetter("episode_id")))


def _shown(step: Record, is_evaluation: bool, path: Path) -> Said | Sampled | None:
    if step["response_ids"]:
        prompt, response = (np.array(step[name], np.int32) for name in ("prompt_ids", "response_ids"))
        return Sampled(prompt, response, step["response_mask"], step["prompt_text"][-40:])
    if not is_evaluation:
        return None  # A role with an endpoint of its own.
    if not step.get("request"):
        raise DataError(f"{path} does not hold the endpoint's messages. Run `agent-r1 eval` again.")
    request = json.loads(step["request"])
    return Said(request["messages"], {"role": "assistant", "content": step["response_text"]}, request["tools"])
