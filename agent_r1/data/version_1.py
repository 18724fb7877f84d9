"""Recognising tasks in what a run folder of format version 1 stored about them."""

import hashlib
import json
import random
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product

from agent_r1.data.columns import known_name
from agent_r1.data.identity import STORED_KEY, task_key
from agent_r1.data.layouts import KEY_COLUMN, READER_COLUMNS
from agent_r1.trajectory import Task

UNKNOWN = "unknown"
"""What the key begins with of an episode whose file has none."""


def old_keys(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if "-" not in key}


def is_among(task: Task, keys: Collection[str]) -> bool:
    return bool(keys) and any(key in keys for key in _possible_keys(task))


def _possible_keys(task: Task) -> Iterator[str]:
    """Such a key stood for a prompt, or for a whole row before the reader added its defaults."""
    yield _key([task.messages, task.get("env_kwargs") or None])
    row = task.metadata
    copied = {*(row["metadata"] if isinstance(row.get("metadata"), dict) else ())}
    copied |= {known for name in row if (known := known_name(str(name), READER_COLUMNS)) and known != name}
    for added in product(*([set(), names] for names in ({"extra_info"}, {"reward_model"}, copied) if names)):
        left_out = {KEY_COLUMN}.union(*added)
        yield _key({name: value for name, value in row.items() if name not in left_out})


def _key(content: object) -> str:
    try:
        text = json.dumps(content, sort_keys=True, default=str)
    except TypeError:
        return ""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def was_asked(task: Task, prompts: str) -> bool:
    """Whether its question stands in these prompts. One without an answer may be a stand-in that many share."""
    question = task.instruction if prompts and task.ground_truth is not None else ""
    return bool(question and question in prompts and re.search(rf"(?<!\w){re.escape(question)}(?!\w)", prompts))


def held_out_by_position(tasks: list[Task], cap: int) -> list[Task]:
    return random.Random(0).sample(tasks, min(cap if cap > 0 else 500, max(1, len(tasks) // 10)))


def give_keys(episodes: Sequence[Task], tasks: Sequence[Task]) -> None:
    """In place. An episode from such a folder takes the key of the task that it was run on, if that is here."""
    if not (old := [each for each in episodes if "-" not in each.get(STORED_KEY, "-")]):
        return
    by_old_key = {key: task for task in tasks for key in _possible_keys(task)}
    for episode in old:
        found = by_old_key.get(episode[STORED_KEY])
        if episode[STORED_KEY].startswith(UNKNOWN):
            found = next((task for task in tasks if was_asked(task, episode.instruction)), None)
        if found:
            episode.metadata[STORED_KEY] = task_key(found)
