"""A model's renderer: from messages to ids, and from a reply's ids to its reasoning, content and calls."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from agent_r1.chat import direct, hermes, template_profile, templates
from agent_r1.chat.call_formats import HERMES, Tools
from agent_r1.chat.encoder import Encoder
from agent_r1.chat.image_marks import ImageMarks
from agent_r1.chat.reply import (
    CHANNEL_MARK,
    REASONING_TAGS,
    Reply,
    open_reasoning,
    outside_reasoning,
    parse,
    read_reply,
)
from agent_r1.chat.turn_end import find_turn_end
from agent_r1.content import Images
from agent_r1.images import Image, ImageError
from agent_r1.model_input import ModelInput
from agent_r1.trajectory import Message

if TYPE_CHECKING:  # It loads torch.
    from agent_r1.chat.vision import Vision

CACHED_PROMPTS = 256
OPENING_MESSAGES = 4
"""The most messages of a prompt whose rendering is cached. A longer conversation is one episode's own."""
PROMPT_END_TOKENS = 32
EXAMPLE_CALL = "tool_name", {"argument": "value"}
Ids = Sequence[int] | np.ndarray


class ChatFormat:
    """A model's chat template, tool-call format and stop tokens.

    A template that describes no tools is extended in the tokenizer, which then renders as the run does.
    """

    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Iterable[int],
        context_length: int | None = None,
        vocab_size: int = 0,
        force_hermes: bool = False,
        vision: "Vision | None" = None,
        blindness: str = "the model takes only text. Choose one that takes images.",
    ) -> None:
        self.vision, self._blindness = vision, blindness
        self.image_marks = (
            None
            if vision is None
            else ImageMarks(
                vision, tokenizer, lambda turns: template_profile.attempt(self._apply_template, turns, None)
            )
        )
        self.never_sampled = vision.reserved if vision else ()
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.vocab_size = vocab_size or len(tokenizer)
        tokenizer.chat_template = templates.as_one(tokenizer.chat_template)
        self._profile = self._settle_format(force_hermes)
        self.call_format = self._profile.form if self._profile else HERMES
        turn_ends = (self._encode(token) for token in self.call_format.turn_ends)
        self.turn_end = find_turn_end(tokenizer)
        self.eos_ids = frozenset([*eos_ids, *(ids[0] for ids in turn_ends if len(ids) == 1)])
        self.eos_ids |= set() if self.turn_end is None else {self.turn_end}
        # The rollouts of a group send the same prompt.
        self._render_cached = lru_cache(CACHED_PROMPTS)(lambda request: self._render(*json.loads(request)))
        self._encode_cached = lru_cache(CACHED_PROMPTS)(self._encode)
        self.encoder = Encoder(tokenizer)
        self._renders_directly = direct.can_render(tokenizer)

    def _settle_format(self, force_hermes: bool) -> template_profile.TemplateProfile | None:
        """Find the template's tool-call format, and extend the template if needed. None means Hermes, as plain text."""
        tokenizer, apply = self.tokenizer, self._apply_template
        with_tools = template_profile.attempt(apply, [template_profile.QUESTION], template_profile.TOOLS)
        if all(mark in with_tools for mark in (template_profile.CALL.name, hermes.OPEN, '"arguments"')):
            return None
        found = None if force_hermes else template_profile.find_profile(apply)
        if found is None or found.form is HERMES:
            tokenizer.chat_template = templates.teaching_hermes(tokenizer.chat_template)
            return None
        if template_profile.CALL.name not in with_tools:
            example = found.write_call(apply, *EXAMPLE_CALL)
            tokenizer.chat_template = templates.describing_tools(tokenizer.chat_template, example)
        return found

    def describe(self) -> str:
        is_ours = self.call_format is HERMES and templates.MARK in self.tokenizer.chat_template
        return f"{self.call_format.name} ({'taught in the system message' if is_ours else 'from the chat template'})"

    def prompt_limit(self, max_prompt_length: int) -> int:
        """The longest prompt that also leaves room for a reply in the model's context."""
        return min(max_prompt_length, self.context_length - 1) if self.context_length else max_prompt_length

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        arguments: Mapping[str, Any] | None = None,
        images: Images | None = None,
    ) -> str:
        """Render messages as a prompt, in which the marks of `images` stay.

        `arguments` go to the template, and must pass `check_template_arguments`.
        """
        if images:
            if self.image_marks is None:
                raise ImageError(f"the prompt has an image, but {self._blindness}")
            return self.image_marks.rendered(messages, images, lambda turns: self.render(turns, tools, arguments))
        if len(messages) <= OPENING_MESSAGES or not self._renders_directly:
            return self._render_cached(json.dumps([messages, tools, arguments or {}]))
        tools, arguments = _as_json([tools, arguments or {}])
        plain = [each if _is_text(each) else _as_json(each) for each in messages]
        return direct.render(self.tokenizer, self._adapted(plain), tools, **arguments or {})

    def pieces(self, text: str, images: Images) -> tuple[list[str], list[Image]]:
        """A rendered prompt as the texts to tokenize one by one, and the images that they show."""
        return self.image_marks.pieces(text, images) if self.image_marks else ([text], [])

    def joined(self, start: ModelInput, encoded: Sequence[Ids], shown: Sequence[Image]) -> ModelInput:
        """`start`, followed by the ids of `pieces`."""
        ids = encoded[0] if len(encoded) == 1 else np.concatenate(encoded)
        if not shown:
            return start.extended(ids)
        if self.vision is None:
            raise ImageError(f"the prompt has an image, but {self._blindness}")
        return start.extended(self.vision.keyed(np.asarray(ids), shown)).showing(shown, self.vision.placeholder)

    def model_input(self, text: str, images: Images, start: ModelInput | None = None) -> ModelInput:
        """A rendered prompt's input, for callers outside an event loop."""
        texts, shown = self.pieces(text, images)
        return self.joined(start or ModelInput.of([]), list(map(self.encode, texts)), shown)

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        if self._profile is None:
            return hermes.write_call(name, arguments)
        return self._profile.write_call(self._apply_template, name, arguments)

    def write_reply(self, messages: Sequence[Message], reply: Message, tools: Tools | None) -> list[int]:
        """The ids with which the model would give this reply, up to the token that ends its turn."""
        prompt, reply = self.render(messages, tools), self._in_own_format(reply)
        turns = self._adapted([*messages, reply])
        whole = template_profile.attempt(partial(self._apply_template, add_generation_prompt=False), turns, tools)
        calls = [call["function"] for call in reply.get("tool_calls") or []]
        if whole.startswith(prompt) and (reply.get("content") or "").strip()[-20:] in whole[len(prompt) :]:
            text = whole[len(prompt) :]
        else:
            written = [
                self.write_call(call["name"], template_profile.as_object(call.get("arguments"))) for call in calls
            ]
            text = "\n".join(filter(None, [reply.get("content"), *written]))
            text = text if self.call_format is HERMES and "</think>" in text else outside_reasoning(prompt, text)
        ids = self._encode(text)
        if end := next((at + 1 for at, token in enumerate(ids) if token in self.eos_ids), None):
            return ids[:end]
        own_end = [each for token in self.call_format.turn_ends[: len(calls)] for each in self._encode(token)]
        usual_end = self.tokenizer.eos_token_id if self.turn_end is None else self.turn_end
        return ids + (own_end if len(own_end) == 1 else [usual_end])

    def _in_own_format(self, message: Message) -> Message:
        """The message with any Hermes-text calls as structured `tool_calls`, if the model has another format."""
        reply = read_reply(str(message.get("content") or ""))
        if self._profile is None or not reply.calls or message.get("tool_calls"):
            return message
        reply.is_hermes = False
        return reply.with_results([""])[0]

    def call_opening(self, name: str | None) -> str:
        """A tool call's text up to its arguments or, without a name, up to the name. It ends at a token boundary."""
        if self._profile is None:
            return hermes.call_opening(name)
        calls = [(name or "a", {}), (name or "b", {"b": 1})]
        return os.path.commonprefix([self.write_call(*call) for call in calls]).rstrip(' <{"')

    def encode(self, text: str) -> list[int]:
        """The text's ids, for callers outside an event loop. Episodes use `encoder`."""
        return list(self._encode_cached(text))

    def decode(self, ids: Ids, keep_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def without_eos(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.eos_ids else ids

    def reply_text(self, ids: list[int]) -> str:
        """A reply's text, with the tags that are special tokens, but without those that frame a turn."""
        return self.decode([token for token in self.without_eos(ids) if token not in self._framing], keep_special=True)

    def read(self, ids: list[int], prompt_ids: Ids, tools: Tools | None = None, prefill: str = "") -> Reply:
        """Decode and parse a sampled reply. `prefill` is the reply's beginning, which ends the prompt."""
        last = np.asarray(prompt_ids[-PROMPT_END_TOKENS - len(prefill.encode()) :], np.int64)
        end = self.decode(last[last >= 0], keep_special=True)
        return parse(prefill + self.reply_text(ids), self.call_format, tools, open_reasoning(end.removesuffix(prefill)))

    @cached_property
    def _framing(self) -> frozenset[int]:
        tokenizer, turn = self.tokenizer, {"role": "assistant", "content": ""}
        frame = template_profile.attempt(
            self._apply_template, [template_profile.QUESTION, turn, template_profile.QUESTION], None
        )
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        tags = "".join(tag for pair in REASONING_TAGS for tag in pair) + (frame if CHANNEL_MARK in frame else "")
        named = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id)
        return frozenset(
            each for each, text in special.items() if each in named or (text in frame and text not in tags)
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], tools: Tools | None, arguments: dict[str, Any]) -> str:
        return self._apply_template(self._adapted(messages), tools, **arguments)

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        plain = [_without_channels(message) for message in messages]
        return self._profile.adapted(plain) if self._profile else plain

    def _apply_template(self, messages: list[Message], tools: Tools | None, **arguments: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, **{"add_generation_prompt": True, **arguments}
        )


def _is_text(message: Any) -> bool:
    return (
        type(message) is dict
        and len(message) == 2
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
    )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _without_channels(message: Message) -> Message:
    """The message without Harmony's channel tags. gpt-oss's template refuses a reply as it was sampled."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str) or CHANNEL_MARK not in content:
        return message
    reply = read_reply(content)
    attempts = [call.text for call in reply.calls if isinstance(call, hermes.MalformedCall)]
    return message | {"content": "\n".join(filter(None, [reply.visible, *attempts])).replace(CHANNEL_MARK, "")}


def check_template_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse arguments that are not template variables, and would replace the template or the messages."""
    from transformers import PreTrainedTokenizerBase

    reserved = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
    for name in arguments:
        if name in reserved or not (name.isidentifier() and name.isascii()):
            raise ValueError(f"{name!r:.40} is not a variable that can be given to a chat template")


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
