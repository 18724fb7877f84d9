"""Between messages and token ids."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from agent_r1.chat import hermes
from agent_r1.trajectory import Message

Tools = list[dict[str, Any]]
CACHED_PROMPTS = 256


@dataclass(frozen=True)
class Prefix:
    """A text, and the ids that it was read or sampled as."""

    text: str
    ids: list[int]


class ChatFormat:
    def __init__(
        self, tokenizer: Any, eos_ids: Iterable[int], context_length: int | None = None, vocab_size: int = 0
    ) -> None:
        self.vocab_size = vocab_size or len(tokenizer)
        self.tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        self.context_length = context_length
        # The rollouts of a group send the same prompt.
        self._render_cached = lru_cache(CACHED_PROMPTS)(lambda request: self._render(*json.loads(request)))
        self._encode_cached = lru_cache(CACHED_PROMPTS)(self._encode)

    def prompt_limit(self, max_prompt_length: int) -> int:
        """The longest prompt that also leaves room for a reply in the model's context."""
        return min(max_prompt_length, self.context_length - 1) if self.context_length else max_prompt_length

    def render(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        return self._render_cached(json.dumps([messages, tools]))

    def encode(self, text: str, earlier: Sequence[Prefix] = ()) -> list[int]:
        """The ids of `text`. Where it continues an earlier turn, that turn keeps its ids, and so its computation."""
        for prefix in reversed(earlier):
            if text.startswith(prefix.text):
                return prefix.ids + self._encode_cached(text[len(prefix.text) :])
        return list(self._encode_cached(text))

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def without_eos(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.eos_ids else ids

    def reply_text(self, ids: list[int]) -> str:
        return self.decode(self.without_eos(ids))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], tools: Tools | None) -> str:
        if tools and not self._teaches_hermes:
            messages, tools = with_system_text(messages, hermes.describe_tools(tools)), None
        return self._apply_template(messages, tools)

    def _apply_template(self, messages: list[Message], tools: Tools | None) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False
        )

    @cached_property
    def _teaches_hermes(self) -> bool:
        function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._apply_template([{"role": "user", "content": ""}], [{"type": "function", "function": function}])
        return all(mark in text for mark in ("probe_tool", hermes.OPEN, '"arguments"'))


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
