"""Taking a prompt's images through the chat template and the tokenizer, and back to text for display."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from agent_r1.content import Images, mark, split_at_marks
from agent_r1.images import Image, ImageError
from agent_r1.model_input import ModelInput
from agent_r1.trajectory import Message

if TYPE_CHECKING:  # It loads torch.
    from agent_r1.chat.vision import Vision

Render = Callable[[list[Message]], str]
BEFORE, AFTER = "{before}", "{after}"


class ImageMarks:
    """Each mark ends up where the template puts its image, and there becomes the processor's tokens."""

    def __init__(self, vision: "Vision", tokenizer: Any, render: Render) -> None:
        self._vision, self._tokenizer, self._render = vision, tokenizer, render
        self._anchor = self._text([vision.anchor])
        names = filter(None, (self._text([token]) for token in vision.reserved))
        self._within_reserved = re.compile("|".join(f"(?<={re.escape(n[0])})(?={re.escape(n[1:])})" for n in names))

    def rendered(self, messages: Sequence[Message], images: Images, render: Render) -> str:
        takes_parts, written = self._style

        def for_template(message: Message) -> Message:
            pieces = split_at_marks(message["content"], images) if isinstance(message.get("content"), str) else []
            if not any(isinstance(piece, Image) for piece in pieces):
                return message
            if not (takes_parts and message["role"] == "user"):
                texts = (piece if isinstance(piece, str) else written + mark(piece, {}) for piece in pieces)
                return message | {"content": "".join(texts)}
            parts: list[Message] = []
            for piece in pieces:
                parts += [{"type": "image"}] if isinstance(piece, Image) else []
                parts.append({"type": "text", "text": piece if isinstance(piece, str) else mark(piece, {})})
            return message | {"content": parts}

        done, shown = [""], set()
        for piece in split_at_marks(render(list(map(for_template, messages))), images):
            if isinstance(piece, str):
                done.append(piece)
            else:
                before, _, after = done.pop().rpartition(self._anchor)
                done += [before, mark(piece, {}), after]
                shown.add(piece.key)
        if shown != images.keys():
            raise ImageError("the model's chat template leaves out a message with an image. Show it in a user's.")
        return "".join(done)

    def pieces(self, text: str, images: Images) -> tuple[list[str], list[Image]]:
        """The texts to tokenize, one by one, and the images that they show.

        Text that spells a reserved token is cut within it, and so stays text.
        """
        texts, shown = [""], []
        for piece in split_at_marks(text, images):
            if isinstance(piece, str):
                first, *others = self._within_reserved.split(piece)
                texts[-1:] = [texts[-1] + first, *others]
            else:
                texts[-1] += self._text(self._vision.view(piece).ids)
                shown.append(piece)
        return texts, shown

    def in_place_of_tokens(self, text: str, prompt: ModelInput) -> str:
        """A prompt's decoded text, with a mark in place of each image's tokens."""
        done = []
        for image in prompt.images:
            before, _, text = text.partition(self._text(self._vision.view(image).ids))
            done += [before, mark(image, {})]
        return "".join([*done, text])

    def collapsed(self, ids: np.ndarray) -> list[int]:
        """Keyed ids with one token for each image, for a server that expands them itself."""
        done: list[int] = []
        end = 0
        for image, places in self._vision.spans(ids):
            own = self._vision.view(image).ids
            # Gemma puts line breaks around an image, which merge with those beside them.
            lead, trail = (self._text([own[at]]) if self._text([own[at]]).isspace() else "" for at in (0, -1))
            start = places[0] - own.index(self._vision.placeholder)
            done += ids[end:start].tolist() if start >= end else []
            done += self._encode(self._text([int(ids[start])]).removesuffix(lead)) if lead and start >= end else []
            end = start + len(own)
            done.append(self._vision.anchor)
            rest = self._text([int(ids[end - 1])]).removeprefix(trail) if trail else ""
            is_next = end < len(ids) and ids[end] == self._vision.anchor
            done += self._encode(rest.removesuffix(lead) if is_next else rest)
        return done + ids[end:].tolist()

    @cached_property
    def _style(self) -> tuple[bool, str]:
        """Whether the template takes a list of parts, and what it writes for an image."""
        parts = [{"type": "text", "text": BEFORE}, {"type": "image"}, {"type": "text", "text": AFTER}]
        written = self._render([{"role": "user", "content": parts}]).partition(BEFORE)[2].partition(AFTER)[0]
        if self._anchor in written:
            return True, written
        start, end = (self._text([] if token is None else [token]) for token in self._vision.frame)
        return False, start + self._anchor + end

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
