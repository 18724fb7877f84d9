"""Asking a model, over an OpenAI-compatible endpoint, for a task about a passage."""

import json
import os
import re
from collections.abc import Sequence

import openai

from agent_r1.config.secrets import hide
from agent_r1.config.task_reader import DataGenerationConfig
from agent_r1.data.columns import HALF_CHARACTER
from agent_r1.data.tables import Record
from agent_r1.errors import ConfigError, DataError

KEY = "task_reader.data_generation"
RETRIES = 3
MAX_REPLY_CHARACTERS = 50_000
MAX_OBJECTS = 200
"""The most JSON objects to try in a reply, since each costs a pass over it."""
REQUEST = (
    "Write one new question that the passage below answers. It must make sense to someone who cannot see the passage, "
    'and have a short answer. Reply with one JSON object: {"question": "...", "answer": "..."}'
)


class TaskWriter:
    def __init__(self, config: DataGenerationConfig) -> None:
        self._config = config
        self._key = os.environ.get(config.api_key_env, "")
        if not self._key and config.base_url is None:
            raise ConfigError(f"Generating tasks needs a key in ${config.api_key_env}, or {KEY}.base_url. Set one.")
        self._client = openai.OpenAI(
            base_url=config.base_url, api_key=self._key or "unset", timeout=config.timeout, max_retries=RETRIES
        )

    def write(self, passage: str, examples: Sequence[str], taken: Sequence[str]) -> Record | None:
        """Ask the model for one task about the passage. Returns None if the reply holds no task."""
        lists = {"Follow the style of these questions": examples, "Ask something other than": taken}
        parts = [f"{title}:\n- " + "\n- ".join(questions) for title, questions in lists.items() if questions]
        return _task_in(self._ask("\n\n".join([REQUEST, *parts, f"Passage:\n{passage}"])))

    def close(self) -> None:
        self._client.close()

    def _ask(self, prompt: str) -> str:
        config = self._config
        try:
            completion = self._client.chat.completions.create(
                model=str(config.llm_model),
                messages=[{"role": "user", "content": prompt}],
                temperature=config.temperature,
            )
        except openai.OpenAIError as error:
            # Some endpoints repeat a key that they refuse.
            cause = hide(str(error), [self._key] if self._key else [])
            raise DataError(
                f"{config.llm_model} at {self._client.base_url} cannot write tasks: {cause:.300} "
                f"Check {KEY}.base_url and llm_model, and the key in ${config.api_key_env}."
            ) from None
        if not getattr(completion, "choices", None):
            raise DataError(f"{self._client.base_url} gave no chat completion. Check {KEY}.base_url.")
        return completion.choices[0].message.content or ""


def _task_in(reply: str) -> Record | None:
    """The reply's last JSON object that is a task. Models put reasoning, prose and code fences around it."""
    reply = reply[-MAX_REPLY_CHARACTERS:]
    for opening in reversed(list(re.finditer(r'\{\s*"', reply))[-MAX_OBJECTS:]):
        try:
            found = json.JSONDecoder(strict=False).raw_decode(reply, opening.start())[0]
        except (ValueError, RecursionError):
            continue
        question, answer = found.get("question"), found.get("answer")
        if isinstance(question, str) and isinstance(answer, str | int | float):
            task = {"question": question.strip(), "answer": str(answer).strip()}
            if all(text.strip(".") and not HALF_CHARACTER.search(text) for text in task.values()):
                return task
    return None
