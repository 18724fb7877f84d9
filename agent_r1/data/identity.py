"""A task's identity, by which it is known in any file, layout or run.

A task's key has two parts. The first stands for its question. The second stands for the rest of its row, and counts
only where an environment may read that, and where rows with one question differ in it.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_hexdigest

from agent_r1.content import with_marks
from agent_r1.data.columns import is_blank
from agent_r1.data.digests import as_json
from agent_r1.data.layouts import ANSWER_COLUMNS, KEY_COLUMN, PROMPT_COLUMNS
from agent_r1.trajectory import Task

DEMONSTRATION = "demonstration"
"""The column of a task that holds the steps to imitate."""
STORED_KEY = "stored_task_key"
"""The column in which an episode from a run's folder keeps the key of its task."""
SAYS_WHERE_FROM = re.compile(r"(?i)data_source|ability|split|unnamed: \d+|__index_level_\d+__")
NUMBERS_THE_ROW = re.compile(r"(?i)_?((row|sample|example|task|question|problem)[ _-]?)?(id|idx|index|uid|uuid)|qid")


def task_key(task: Task) -> str:
    return task.get(STORED_KEY) or f"{question_key(task)}-{_digest(json.dumps(_rest(task), default=as_json))[:8]}"


def question_key(task: Task) -> str:
    row = task.metadata
    if STORED_KEY in row:
        return row[STORED_KEY].partition("-")[0]
    if KEY_COLUMN in row and not is_blank(row[KEY_COLUMN]):
        # As a prompt of that text, so that a recipe which words a question knows it as a plain file does.
        return _digest(f"user\0{str(row[KEY_COLUMN]).strip()}\0")
    if not task.messages:
        return _digest(json.dumps([row.get("env_kwargs") or None, sorted(_seeds(row))], default=as_json))
    return _digest("".join([f"{each['role']}\0{with_marks(each['content'], {}).strip()}\0" for each in task.messages]))


def _digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="replace"))


def _seeds(row: dict[str, Any]) -> list[str]:
    fields = {**(row.get("extra_info") or {}), **row}
    return [f"{name}={value}" for name, value in fields.items() if name.lower().endswith("seed")]


def _rest(task: Task) -> list[Any]:
    """The fields that tell apart tasks with one question: the answer, and the columns that an environment may read.

    A row's number counts only if there is no answer, since its environment may then go by that number.
    """
    if DEMONSTRATION in task.metadata or not is_blank(task.get(KEY_COLUMN)):
        return []
    has_answer, fields = not is_blank(task.ground_truth), {**(task.get("extra_info") or {}), **task.metadata}
    names = _telling(tuple(fields), has_answer)
    answer = str(task.ground_truth).strip() if isinstance(task.ground_truth, str | int | float) else task.ground_truth
    return [as_json(answer), *([name, as_json(fields[name])] for name in names if not is_blank(fields[name]))]


@lru_cache(maxsize=64)
def _telling(columns: tuple[Any, ...], has_answer: bool) -> list[Any]:
    known = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, "reward_model", "extra_info", "metadata"}
    return [
        name
        for name in sorted(set(columns) - known, key=str)
        if not SAYS_WHERE_FROM.fullmatch(str(name)) and not (has_answer and NUMBERS_THE_ROW.fullmatch(str(name)))
    ]


class Identities:
    """Gives each of a run's tasks an identity, which is equal for rows that are the same task."""

    def __init__(
        self, splits: Iterable[Sequence[Task]], is_only_its_prompt: Callable[[Task], bool], stored: Collection[str] = ()
    ) -> None:
        self._known: dict[int, str] = {}
        self._shared: set[str] = set()
        """The questions that stand for several tasks each."""
        every: list[Task] = []
        reads_rows = False
        for tasks in splits:
            first: dict[str, Task] = {}
            for task in tasks:
                question = self._known[id(task)] = question_key(task)
                other = first.setdefault(question, task)
                if other is not task and question not in self._shared and not is_only_its_prompt(task):
                    self._shared.update([question] if task_key(other) != task_key(task) else [])
            reads_rows |= not all(map(is_only_its_prompt, tasks[:1]))
            every += tasks
        seen: dict[str, str] = {}
        for key in stored if reads_rows else ():
            if seen.setdefault(question := key.partition("-")[0], key) != key:
                self._shared.add(question)
        for task in every if self._shared else ():
            if self._known[id(task)] in self._shared:
                self._known[id(task)] = task_key(task)
        self._tasks = every
        """The tasks, kept alive so that their `id()` is not reused."""

    def of(self, task: Task) -> str:
        return self._known[id(task)]

    def of_keys(self, keys: Iterable[str]) -> set[str]:
        questions = ((key, key.partition("-")[0]) for key in keys)
        return {key if question in self._shared else question for key, question in questions}
