"""A message's content: a text, or a list of text parts and images.

Code that works on texts is given each image as a mark, with a table of the images that marks may stand for. A mark
that is not in the table stays text, so nobody can call up an image by writing one.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_r1.images import Image, ImageError, read_image

Images = dict[str, Image]
"""Images by their keys."""
Read = Callable[[Any], Image]
MARK = re.compile(r"<image:([0-9a-f]{32})>")
PLACE = "<image>"
"""What users write where an image goes."""
IMAGE_TYPES = ("image", "image_url", "input_image")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def holds_images(content: Any) -> bool:
    return isinstance(content, list) and any(map(is_image_part, content))


def shows_images(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and any(
        isinstance(each, dict) and holds_images(each.get("content")) for each in messages
    )


def source_of(part: Mapping[str, Any]) -> Any:
    """A part's image as transformers, OpenAI or Anthropic have it, or None if the part only says where one goes."""
    if isinstance(source := part.get("source"), Mapping):
        return f"data:{source.get('media_type')};base64,{source['data']}" if source.get("data") else source.get("url")
    return next((part[name] for name in ("image_url", "image", "url", "path") if part.get(name) is not None), None)


def mark(image: Image, found: Images) -> str:
    found[image.key] = image
    return f"<image:{image.key}>"


def text_of(content: Any, write: Callable[[Any], str] = lambda source: PLACE) -> str:
    """The content as one text, with what `write` gives for each image."""
    if not holds_images(content):
        return content if isinstance(content, str) else str(content)
    text, after_text = "", False
    for part in content:
        own = part if isinstance(part, str) else part.get("text") if isinstance(part, Mapping) else None
        if is_image_part(part):
            text, after_text = text + write(source_of(part)), False
        elif isinstance(own, str):
            text, after_text = text + "\n" * after_text + own, True
        else:
            raise ImageError(f"a message's parts must be texts and images, unlike {part!r:.60}.")
    return text


def with_marks(content: Any, found: Images, read: Read = read_image) -> str:
    return text_of(content, lambda source: mark(read(source), found))


def marked(messages: Sequence[Any], read: Read = read_image) -> tuple[list[Any], Images]:
    """The messages with marks in place of their images, and those images."""
    found: Images = {}
    return [
        {**each, "content": with_marks(each["content"], found, read)}
        if isinstance(each, Mapping) and holds_images(each.get("content"))
        else each
        for each in messages
    ], found


def split_at_marks(text: str, found: Images) -> list[str | Image]:
    pieces: list[str | Image] = []
    start = 0
    for each in MARK.finditer(text):
        if each[1] in found:
            pieces += [text[start : each.start()], found[each[1]]]
            start = each.end()
    return [piece for piece in (*pieces, text[start:]) if piece]


def unmarked(messages: Sequence[Any], found: Images, portable: bool = False) -> list[Any]:
    """The messages with their images as OpenAI's parts. With `portable`, they are fit for another program."""

    def part(piece: str | Image) -> dict[str, Any]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        return {"type": "image_url", "image_url": {"url": piece.portable_url if portable else piece.url}}

    def restored(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        pieces = split_at_marks(content, found) if isinstance(content, str) else []
        has_images = any(isinstance(piece, Image) for piece in pieces)
        return {**message, "content": list(map(part, pieces))} if has_images else message

    return list(map(restored, messages)) if found else list(messages)


def with_images(messages: Sequence[Any], images: Sequence[Any], read: Read = read_image) -> list[Any]:
    """The messages with these images at their `<image>` marks or, if they have none, before the user's first words."""
    found: Images = {}

    def written(source: Any) -> str:
        return PLACE if source is None else mark(read(source), found)

    texts = [text_of(each["content"], written) if each.get("content") else "" for each in messages]
    users = [at for at, each in enumerate(messages) if each["role"] == "user"]
    if not any(PLACE in text for text in texts) and users and not found:
        texts[users[0]] = PLACE * len(images) + texts[users[0]]
    if (places := sum(text.count(PLACE) for text in texts)) != len(images):
        raise ImageError(f"there are {places} {PLACE} marks for {len(images)} images. Give each image one mark.")
    marks = iter([mark(read(each), found) for each in images])
    texts = [re.sub(PLACE, lambda _: next(marks), text) for text in texts]
    pairs = zip(messages, texts, strict=True)
    return unmarked([{**each, "content": text} if MARK.search(text) else each for each, text in pairs], found)
