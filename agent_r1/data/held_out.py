"""Knowing a task by its content, so that validation stays apart from training however the files change."""

import hashlib
import json
import random
from collections.abc import Collection, Iterable
from typing import Literal

from agent_r1.data.demonstrations import is_demonstration
from agent_r1.trajectory import Task

HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 500
KEY_BYTES = 8
Earlier = Collection[str] | Literal["by position"]
"""What a run has held out so far: keys, or for a run that stored none, the places of rows."""


def content_key(task: Task) -> str:
    """A question with a known answer is its prompt. Other tasks may share a prompt and differ in any column."""
    is_question = task.messages and (
        (task.ground_truth is not None and task.get("reward_model")) or is_demonstration(task)
    )
    content = [task.messages, task.get("env_kwargs") or None] if is_question else task.metadata
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=KEY_BYTES).hexdigest()


def fingerprint(tasks: Iterable[Task]) -> str:
    each = sorted(f"{content_key(task)}{task.ground_truth}" for task in tasks)
    return hashlib.blake2b(json.dumps(each).encode(), digest_size=KEY_BYTES).hexdigest()


def hold_out(tasks: list[Task], most: int, earlier: Earlier) -> tuple[list[Task], list[Task]]:
    """The same tasks for every seed and order of rows. A repeat of a held-out task is not trained on either."""
    count = min(most if most > 0 else HELD_OUT_MOST, max(1, int(len(tasks) * HELD_OUT_SHARE)))
    keys = [content_key(task) for task in tasks]
    by_key = dict(zip(reversed(keys), reversed(tasks), strict=True))
    if earlier == "by position":
        val = random.Random(0).sample(tasks, count)
    else:
        val = [by_key[key] for key in sorted(by_key.keys() & set(earlier)) or sorted(by_key)[:count]]
    held = set(map(content_key, val))
    return [task for task, key in zip(tasks, keys, strict=True) if key not in held], val
