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

from agent_r1.config.schema import Config
from agent_r1.content import MARK, unmarked
from agent_r1.data.attachments import Attachments
from agent_r1.data.columns import is_blank, with_known_names
from agent_r1.data.digests import digest
from agent_r1.data.identity import DEMONSTRATION, STORED_KEY
from agent_r1.data.layouts import CONVERSATION_COLUMNS, structured_cell, with_system_message
from agent_r1.data.messages import prompt_messages, read_tool
from agent_r1.data.migrations import UNKNOWN
from agent_r1.data.tables import Located, Record
from agent_r1.data.turn_marks import refuse_other_marks, take_marks
from agent_r1.errors import DataError
from agent_r1.images import IMAGES_FOLDER, Image, ImageError, read_image
from agent_r1.trajectory import Message, Task

STEP_COLUMNS = ["episode_id", "prompt_ids", "response_ids", "response_mask", "prompt_text", "response_text"]


@dataclass(frozen=True)
class TextDemonstration:
    messages: list[Message]
    reply: Message
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Sampled:
    prompt_ids: np.ndarray
    response_ids: np.ndarray
    response_mask: list[int] | None
    prompt_end: str
    """The last characters of the prompt's text, by which ids from another tokenizer are detected."""
    images: tuple[Image, ...] = ()


def is_demonstration(task: Task) -> bool:
    steps = task.get(DEMONSTRATION)
    return isinstance(steps, list) and bool(steps) and isinstance(steps[0], TextDemonstration | Sampled)


def can_roll_out(task: Task, config: Config) -> bool:
    """Whether a task can be rolled out. A demonstration can only if it has a ground truth and the run has a reward."""
    return not is_demonstration(task) or (task.ground_truth is not None and not config.runs_without_reward)


def from_conversation(row: Record, may_be_a_task: bool, attachments: Attachments) -> Record | None:
    """Turn a row with a conversation into a demonstration, or return None if it has none.

    The row gains a step for each trained reply, and the messages before the first of those as its prompt.
    """
    row = with_known_names(row, (*CONVERSATION_COLUMNS, "tools", "system"))
    column = next((name for name in CONVERSATION_COLUMNS if not is_blank(row.get(name))), None)
    if column is None:
        return None
    given = structured_cell(row, column, list, "a list of {role, content}")
    messages = with_system_message(prompt_messages(given, column), row)
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if may_be_a_task and not replies:
        return None
    if not replies or not replies[0]:
        raise ValueError(f"the column '{column}' needs a question, and then an assistant's reply to imitate.")
    refuse_other_marks(row, given)
    row, messages = attachments.with_images(row, messages)
    tools = [read_tool(each) for each in structured_cell(row, "tools", list, "a list of tools")] or None
    trained = [at for at, message in enumerate(messages) if take_marks(message)]
    if not trained:
        raise ValueError("every reply has the weight 0, so there is nothing to imitate. Remove the row.")
    steps = [TextDemonstration(messages[:at], messages[at], tools) for at in trained]
    return row | {"prompt": messages[: trained[0]], DEMONSTRATION: steps}


def successes(run: Path) -> list[Located]:
    """A run's correct episodes, as rows of demonstrations.

    A training run gives only its training episodes: its validation tasks must stay unseen.
    """
    kind = "val" if (run / "report.json").is_file() else "train"
    found: dict[int, Located] = {}
    for path in sorted(run.glob(f"rollouts/{kind}_*.parquet")):
        for episode, steps in _correct_episodes(path):
            if shown := [each for step in steps if (each := _shown(step, kind == "val", path))]:
                prompt = steps[0]["prompt_text"] or ""
                key = steps[0].get("task_key") or UNKNOWN + digest(prompt)
                row = {"prompt": prompt, DEMONSTRATION: shown, STORED_KEY: key}
                content = hash(tuple((step["prompt_text"], step["response_text"]) for step in steps))
                found.setdefault(content, (f"episode {path.stem}/{episode.replace(' ', '_')}", row))
    if not found:
        raise DataError(
            f"{run} holds no successful episode to imitate. Try more tasks, or use a stronger model. A reward that "
            "is not on a scale from 0 to 1 must also say which episodes are correct."
        )
    return list(found.values())


def _correct_episodes(path: Path) -> Iterator[tuple[str, list[Record]]]:
    try:
        columns = [*STEP_COLUMNS, *({"request", "task_key", "by_policy", "images"} & set(pq.read_schema(path).names))]
        steps = pq.read_table(path, columns=columns, filters=[("is_correct", "==", True)]).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as rollouts ({error}). Restore the file, or remove it.") from error
    return ((episode, list(own)) for episode, own in groupby(steps, itemgetter("episode_id")))


def _shown(step: Record, is_evaluation: bool, path: Path) -> TextDemonstration | Sampled | None:
    try:
        images = tuple(read_image(path.parent.parent / IMAGES_FOLDER / key) for key in step.get("images") or ())
    except ImageError as error:
        raise DataError(f"{path} shows an image that its run has lost. {error}") from None
    if step["response_ids"]:
        prompt, response = (np.array(step[name], np.int32) for name in ("prompt_ids", "response_ids"))
        return Sampled(prompt, response, step["response_mask"], MARK.split(step["prompt_text"])[-1][-40:], images)
    if not (is_evaluation and step.get("by_policy", True)):
        return None  # A role with an endpoint of its own.
    if not step.get("request"):
        raise DataError(f"{path} does not hold the endpoint's messages. Run `agent-r1 eval` again.")
    request = json.loads(step["request"])
    return TextDemonstration(
        unmarked(request["messages"], {image.key: image for image in images}),
        {"role": "assistant", "content": step["response_text"]},
        request["tools"],
    )
