"""Reading the files that rows name, which lie beside their task file."""

import os
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from agent_r1.content import (
    PLACE,
    holds_images,
    is_image_part,
    marked,
    shows_images,
    source_of,
    text_of,
    unmarked,
    with_images,
)
from agent_r1.data.columns import is_blank, known_name
from agent_r1.data.layouts import structured_cell
from agent_r1.data.tables import Record
from agent_r1.images import Image, ImageError, read_image
from agent_r1.trajectory import Message

SANDBOX_FILES = "sandbox_files"
IMAGE_COLUMNS = ("images", "image")
LIKE_AN_IMAGE = re.compile(
    r"(?i)^\s*(data:|https?://|file://)|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|hei[cf]|avif|svg)\s*$"
)
MAX_FILES, MAX_BYTES = 10_000, 2**30


class Attachments:
    """The files beside one table's source. Each is read once, however many rows name it."""

    def __init__(self, source: str, may_fetch: bool = False) -> None:
        self._may_fetch, self._images = may_fetch, dict[str, Image]()
        self._source = Path(source).absolute()
        self._folder = self._source.parent if self._source.is_file() else Path.cwd()
        self._read = cache(self._read_path)

    def added_to(self, row: Record) -> Record:
        """The row with contents in place of paths, so that its task and its fingerprint follow the contents."""
        if SANDBOX_FILES not in row:
            return row
        given = row[SANDBOX_FILES]
        if isinstance(given, str) and (start := re.match(r"\s*[\[{]", given)):
            given = structured_cell(row, SANDBOX_FILES, list if "[" in start[0] else dict, "paths, or names and texts")
        return row | {SANDBOX_FILES: self._sandbox_files({} if is_blank(given) else given)}

    def may_show_images(self, row: Record) -> bool:
        return bool(_image_columns(tuple(row))) or shows_images(row.get("prompt"))

    def with_images(self, row: Record, messages: list[Message]) -> tuple[Record, list[Message]]:
        """The row with its images as data URLs, and its messages with those in their places."""
        column, given = _image_cell(row)
        places = sum(text_of(each["content"]).count(PLACE) for each in messages) if column else 0
        if not (places or shows_images(messages) or any(map(self._may_be_image, given))):
            return row, messages
        try:
            images = list(map(self._image, given))
            if images or not shows_images(messages) or any(map(_lacks_an_image, messages)):
                messages = with_images(messages, images, self._image) if messages else messages
            else:
                messages = unmarked(*marked(messages, self._image))
        except ImageError as error:
            raise ValueError(f"in the column '{column}', {error}" if column else str(error)) from None
        urls = [image.url for image in images]
        return row | (
            {column: urls[0] if len(urls) == 1 and column.lower() == "image" else urls} if column else {}
        ), messages

    def _may_be_image(self, given: Any) -> bool:
        """A column `image` may also name a container's image, or hold a number."""
        if isinstance(given, str):
            return bool(LIKE_AN_IMAGE.search(given)) or os.path.isfile(self._folder / given)
        return not isinstance(given, int | float)

    def _image(self, given: Any) -> Image:
        if isinstance(given, Mapping) and not given.get("bytes") and given.get("path"):
            given = given["path"]
        if not (isinstance(given, str) and given in self._images):
            # Kept alive, so that rows with one picture share one URL.
            image = read_image(given, self._folder, self._may_fetch)
            self._images[given if isinstance(given, str) else image.key] = image
            return image
        return self._images[given]

    @property
    def image_keys(self) -> list[str]:
        return [image.key for image in self._images.values()]

    def _sandbox_files(self, given: Any) -> dict[str, str | bytes]:
        if isinstance(given, Mapping):
            # Arrow gives each row the names of all.
            files = {_within(name): content for name, content in given.items() if content is not None}
            if odd := [name for name, content in files.items() if not isinstance(content, str | bytes)]:
                raise ValueError(f"the column '{SANDBOX_FILES}' must give a text for {odd[0]!r:.60}.")
            return files
        files = {}
        for path in given if isinstance(given, list) else [given]:
            found = self._read(_within(path))
            if twice := files.keys() & found.keys():
                raise ValueError(f"two paths in the column '{SANDBOX_FILES}' hold a file {min(twice)}. Rename one.")
            files |= found
        return files

    def _read_path(self, name: str) -> dict[str, bytes]:
        files: dict[str, Any] = {}
        path, size = self._folder / name, 0
        if not path.exists():
            raise ValueError(f"the column '{SANDBOX_FILES}' names {path}, which does not exist. Correct that path.")
        for each in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            if each == self._source:
                raise ValueError(f"the column '{SANDBOX_FILES}' would show code the task file. Name a subfolder.")
            if (size := size + each.stat().st_size) > MAX_BYTES or len(files) == MAX_FILES:
                raise ValueError(f"{path} is over the limit of {MAX_FILES} files and 1 GiB. Name less of it.")
            files[each.relative_to(path if path.is_dir() else path.parent).as_posix()] = each.read_bytes()
        return dict(sorted(files.items()))


def _within(name: Any) -> str:
    """A task file may come from anyone, and must not name other files of this machine."""
    path = PurePosixPath(name.strip().replace("\\", "/")) if isinstance(name, str) else None
    if path is None or path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"the column '{SANDBOX_FILES}' has {name!r:.80}. Give a path within the folder, like a/b.csv.")
    return str(path)


def _image_cell(row: Record) -> tuple[str, list[Any]]:
    """The name of the row's column of images, or "", and its entries."""
    names = _image_columns(tuple(row))
    filled = [name for name in names if not is_blank(row[name]) and not (isinstance(row[name], list) and not row[name])]
    if not filled:
        return next(iter(names), ""), []
    if len(filled) > 1:
        raise ValueError(f"the columns {' and '.join(filled)} both hold images. Keep one.")
    given = row[filled[0]]
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = structured_cell(row, filled[0], list, "a list of paths")
    return filled[0], list(given) if isinstance(given, list | tuple) else [given]


@lru_cache(maxsize=64)
def _image_columns(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if known_name(name, IMAGE_COLUMNS)]


def _lacks_an_image(message: Message) -> bool:
    content = message["content"]
    return holds_images(content) and any(is_image_part(part) and source_of(part) is None for part in content)
