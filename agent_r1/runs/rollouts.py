"""Episodes as a parquet file, with a row per step."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.chat.format import ChatFormat
from agent_r1.chat.reply import describe_calls, read_reply
from agent_r1.content import marked, with_marks
from agent_r1.data.columns import encodable
from agent_r1.data.identity import task_key
from agent_r1.files import atomic
from agent_r1.images import IMAGES_FOLDER, Image
from agent_r1.model_input import ModelInput
from agent_r1.trajectory import Episode, Message, Step

ROWS_PER_GROUP = 1024
TOKENS_PER_GROUP = 2**18
"""The prompt tokens at which a row group ends. Every row holds its whole prompt, so this bounds the writer's memory."""
OVERLAP_TOKENS = 8
GROUND_TRUTH_CHARACTERS = 500
BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
MAX_PENDING_TOKENS = 64
"""The most tokens decoded together to complete a split character. The cost grows with the square of their number."""
SCHEMA = pa.schema(
    {
        "task_id": pa.string(),
        "episode_id": pa.string(),
        "trajectory_id": pa.string(),
        "trajectory_name": pa.string(),
        "step_index": pa.int32(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "response_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "prompt_text": pa.string(),
        "response_text": pa.string(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "value": pa.float64(),
        "weights_version": pa.int32(),
        "anchor": pa.string(),
        "termination": pa.string(),
        "is_correct": pa.bool_(),
        "response_tokens": pa.list_(pa.string()),
        "ground_truth": pa.string(),
        "reasoning": pa.string(),
        "request": pa.string(),
        "calls": pa.list_(pa.struct(dict.fromkeys(("name", "arguments", "problem"), pa.string()))),
        "results": pa.list_(pa.string()),
        "task_key": pa.string(),
        "source": pa.string(),
        "by_policy": pa.bool_(),
        "images": pa.list_(pa.string()),
        "final_observation": pa.string(),
    }
)


class TokenTexts:
    """Decodes ids into one text per token. A character that is split over several tokens goes to the last of them."""

    def __init__(self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # Many tokenizers drop the space that opens a text, so tokens are decoded behind another one.
        self._lead = encode("a")[-1:]
        self._lead_length = len(decode(self._lead))
        self._single = cache(lambda token: self._text([token]))

    def __call__(self, ids: Sequence[int]) -> list[str]:
        texts = self.apart(ids)
        if BROKEN_CHARACTER not in "".join(texts):
            return texts
        start = shown = 0
        for index, text in enumerate(texts):
            if start < index:
                text = self._text(ids[start : index + 1])
            if text.endswith(BROKEN_CHARACTER) and index + 1 < min(len(ids), start + MAX_PENDING_TOKENS):
                texts[index] = text.rstrip(BROKEN_CHARACTER)[shown:]
                shown += len(texts[index])
            else:
                texts[index] = text[shown:]
                start, shown = index + 1, 0
        return texts

    def apart(self, ids: Sequence[int]) -> list[str]:
        return list(map(self._single, ids))

    def _text(self, ids: Sequence[int]) -> str:
        return self._decode([*self._lead, *ids])[self._lead_length :]


class PromptTexts:
    """Decodes successive prompts, each time only the tokens that were added to the one before."""

    def __init__(self, chat: ChatFormat, token_texts: TokenTexts) -> None:
        self._chat, self._token_texts = chat, token_texts
        decoder = getattr(getattr(chat.tokenizer, "backend_tokenizer", None), "decoder", None)
        self._tokens_stand_alone = type(decoder).__name__ == "ByteLevel"
        self._prompt, self._text = ModelInput.of([]), ""

    def __call__(self, prompt: ModelInput) -> str:
        if prompt.images and (marks := self._chat.image_marks):
            return marks.in_place_of_tokens(self._decode(prompt.plain), prompt)
        known = len(self._prompt)
        added = self._added(prompt.array, known) if known and prompt.starts_with(self._prompt) else None
        self._prompt, self._text = prompt, self._decode(prompt.array) if added is None else self._text + added
        return self._text

    def _added(self, ids: np.ndarray, known: int) -> str | None:
        """The text of the tokens after the first `known`, or None if they may change the text before them."""
        start = max(0, known - OVERLAP_TOKENS)
        overlap, text = self._decode(ids[start:known]), self._decode(ids[start:])
        return text[len(overlap) :] if text.startswith(overlap) and BROKEN_CHARACTER not in overlap else None

    def _decode(self, ids: np.ndarray) -> str:
        if self._tokens_stand_alone and BROKEN_CHARACTER not in (
            text := "".join(self._token_texts.apart(ids.tolist()))
        ):
            return text
        return self._chat.decode(ids.tolist(), keep_special=True)


def rollouts_name(split: str, step: int) -> str:
    """The path of a step's rollout file within a run folder."""
    return f"rollouts/{split}_{step:06d}.parquet"


def write_rollouts(path: Path, episodes: Sequence[Episode], chat: ChatFormat | None) -> None:
    # Prompts repeat each other's beginnings, which compression finds best, and soonest, in plain values.
    small = [name for name in SCHEMA.names if not name.startswith("prompt_")]
    settings = {"compression": "zstd", "use_dictionary": small, "write_statistics": small}
    with atomic(path) as partial, pq.ParquetWriter(partial, SCHEMA, **settings) as writer:
        for group in _groups(_rows(episodes, chat, cache(lambda image: _store(image, path.parent.parent)))):
            writer.write_table(pa.Table.from_pylist(group, SCHEMA))


def _store(image: Image, run: Path) -> str:
    if not (file := run / IMAGES_FOLDER / image.key).exists():
        with atomic(file) as partial:
            partial.write_bytes(image.content)
    return image.key


def _groups(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group, tokens = [], 0
    for row in rows:
        group.append(row)
        tokens += len(row["prompt_ids"])
        if len(group) == ROWS_PER_GROUP or tokens >= TOKENS_PER_GROUP:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _rows(
    episodes: Sequence[Episode], chat: ChatFormat | None, store: Callable[[Image], str]
) -> Iterator[dict[str, Any]]:
    token_texts = chat and TokenTexts(chat.encode, lambda ids: chat.decode(ids, keep_special=True))
    prompt_texts = chat and token_texts and PromptTexts(chat, token_texts)
    keys = {task.id: task_key(task) for task in {episode.task.id: episode.task for episode in episodes}.values()}
    for episode in episodes:
        for number, trajectory in enumerate(episode.trajectories):
            for index, step in enumerate(trajectory.steps):
                prompt = step.prompt
                messages, sent = marked([] if len(prompt) else step.chat_completions)
                yield vars(step) | {
                    "task_id": episode.task.id,
                    "episode_id": episode.id,
                    "trajectory_id": f"{episode.id}:{number}",
                    "trajectory_name": trajectory.name,
                    "step_index": index,
                    "prompt_ids": prompt.plain,
                    "images": list(map(store, prompt.images or sent.values())),
                    "prompt_text": (prompt_texts and prompt_texts(prompt)) or _transcript(messages),
                    "response_text": (chat and chat.reply_text(step.response_ids)) or step.model_response,
                    "termination": episode.termination.value,
                    "is_correct": episode.is_correct,
                    "response_tokens": token_texts(step.response_ids) if token_texts else [],
                    "ground_truth": _excerpt(episode.task.ground_truth),
                    "reasoning": (reply := read_reply(step.model_response)).reasoning,
                    "request": None if len(prompt) else json.dumps({"messages": messages, "tools": step.tools}),
                    "calls": describe_calls(reply),
                    "results": list(
                        map(encodable, step.results or _sent_back(trajectory.steps[index + 1 : index + 2]))
                    ),
                    "final_observation": step.final_observation and encodable(step.final_observation),
                    "task_key": keys[episode.task.id],
                    "source": episode.task.source_name,
                }


def _sent_back(following: list[Step]) -> list[str]:
    """The tool results with which the next step's request to the gateway ends."""
    latest = (message for step in following for message in reversed(step.chat_completions))
    return [
        with_marks(message["content"], {}) for message in takewhile(lambda message: message["role"] == "tool", latest)
    ][::-1]


def _excerpt(value: Any) -> str | None:
    return None if value is None else encodable(str(value)[:GROUND_TRUTH_CHARACTERS])


def _transcript(messages: list[Message]) -> str:
    """A step's messages as plain text, for one that another endpoint answered and that has no tokens."""
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
