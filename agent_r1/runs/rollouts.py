"""Episodes as a parquet file, with a row per step."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.chat.format import ChatFormat
from agent_r1.chat.reply import describe_calls, read_reply
from agent_r1.data.columns import encodable
from agent_r1.files import atomic
from agent_r1.trajectory import Episode, Step

ROWS_PER_GROUP = 1024
GROUND_TRUTH_CHARACTERS = 500
BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
MAX_PENDING_TOKENS = 64
"""Decoding grows with the square of a stretch of tokens that each end inside a character, so it is cut here."""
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
        "anchor": pa.string(),
        "termination": pa.string(),
        "is_correct": pa.bool_(),
        "response_tokens": pa.list_(pa.string()),
        "ground_truth": pa.string(),
        "reasoning": pa.string(),
        "request": pa.string(),
        "calls": pa.list_(pa.struct(dict.fromkeys(("name", "arguments", "problem"), pa.string()))),
    }
)


class TokenTexts:
    """The text of each token. A character that is split over several tokens goes to the last of them."""

    def __init__(self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # Many tokenizers drop the space that opens a text, so tokens are decoded behind another one.
        self._lead = encode("a")[-1:]
        self._lead_length = len(decode(self._lead))
        self._single = cache(lambda token: self._text([token]))

    def __call__(self, ids: Sequence[int]) -> list[str]:
        texts = list(map(self._single, ids))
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

    def _text(self, ids: Sequence[int]) -> str:
        return self._decode([*self._lead, *ids])[self._lead_length :]


def write_rollouts(path: Path, episodes: Sequence[Episode], chat: ChatFormat | None) -> None:
    rows = _rows(episodes, chat)
    with atomic(path) as partial, pq.ParquetWriter(partial, SCHEMA, compression="zstd") as writer:
        while group := list(islice(rows, ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, SCHEMA))


def _rows(episodes: Sequence[Episode], chat: ChatFormat | None) -> Iterator[dict[str, Any]]:
    prompt_text = lru_cache(64)(lambda ids: chat and chat.decode(list(ids), keep_special=True))
    token_texts = chat and TokenTexts(chat.encode, lambda ids: chat.decode(ids, keep_special=True))
    for episode in episodes:
        for number, trajectory in enumerate(episode.trajectories):
            for index, step in enumerate(trajectory.steps):
                yield vars(step) | {
                    "task_id": episode.task.id,
                    "episode_id": episode.id,
                    "trajectory_id": f"{episode.id}:{number}",
                    "trajectory_name": trajectory.name,
                    "step_index": index,
                    "prompt_text": prompt_text(tuple(step.prompt_ids)) or _transcript(step),
                    "response_text": (chat and chat.reply_text(step.response_ids)) or step.model_response,
                    "termination": episode.termination.value,
                    "is_correct": episode.is_correct,
                    "response_tokens": token_texts(step.response_ids) if token_texts else [],
                    "ground_truth": _excerpt(episode.task.ground_truth),
                    "reasoning": (reply := read_reply(step.model_response)).reasoning,
                    "request": None
                    if step.prompt_ids
                    else json.dumps({"messages": step.chat_completions, "tools": step.tools}),
                    "calls": describe_calls(reply),
                }


def _excerpt(value: Any) -> str | None:
    return None if value is None else encodable(str(value)[:GROUND_TRUTH_CHARACTERS])


def _transcript(step: Step) -> str:
    """For a step that another endpoint answered, and that has no tokens."""
    return "\n".join(f"{message['role']}: {message['content']}" for message in step.chat_completions)
