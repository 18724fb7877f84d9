"""An image, which is known by its content, and the ways in which users give one."""

import base64
import io
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

IMAGES_FOLDER = "images"
"""Where a run folder keeps the file of each image, under its key."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000
MAX_BYTES = 2**27
FETCH_SECONDS = 30
MAX_REMEMBERED = 2**20
ORIENTATION = 0x0112


class ImageError(ValueError):
    """An image cannot be read, or cannot be shown to this model."""


class Image:
    """An image file, as a data URL. A process has one object for all the files that look alike."""

    def __init__(self, url: str, key: str, size: tuple[int, int]) -> None:
        self.url, self.size = url, size
        self.key = key
        """A hash of the pixels, as a person sees them."""

    @staticmethod
    def of(url: str) -> "Image":
        digest = xxh3_128_digest(url.encode(errors="replace"))
        if (facts := _FACTS.get(digest)) is None:
            pixels = _as_seen(_content(url))
            state = xxh3_128(repr(pixels.size).encode())
            state.update(pixels.tobytes())
            if len(_FACTS) == MAX_REMEMBERED:
                _FACTS.clear()
            facts = _FACTS[digest] = state.hexdigest(), pixels.size
        return _interned(url, *facts)

    @property
    def content(self) -> bytes:
        return _content(self.url)

    def pixels(self) -> "Pixels":
        return _as_seen(self.content)

    @cached_property
    def portable_url(self) -> str:
        """A data URL that other programs see as we do, whether or not they heed rotation and transparency."""
        with _opened(self.content) as file:
            is_plain = file.format in ("PNG", "JPEG") and file.mode in ("RGB", "L") and not file.has_transparency_data
            if is_plain and file.getexif().get(ORIENTATION, 1) == 1:
                return self.url
        return _data_url(as_png(self.pixels()))

    @cached_property
    def token(self) -> int:
        """The negative id that stands in a prompt for each of its placeholder tokens.

        Whatever shares the work on equal ids thus shares by content. No other image of this process ever gets it.
        """
        with _LOCK:
            token = -1 - int(self.key[:8], 16) % 2**30
            while _KEYS.setdefault(token, self.key) != self.key:
                token -= 1
        return token

    @staticmethod
    def with_token(token: int) -> "Image":
        return _ALIVE[_KEYS[token]]

    def __repr__(self) -> str:
        return f"Image({self.key})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.url, self.key, self.size, self.token)


_LOCK = threading.Lock()
_FACTS: dict[bytes, tuple[str, tuple[int, int]]] = {}
"""The key and size of each URL that was decoded, by its digest. An episode sends its images again at every turn."""
_ALIVE: weakref.WeakValueDictionary[str, Image] = weakref.WeakValueDictionary()
_KEYS: dict[int, str] = {}


def _interned(url: str, key: str, size: tuple[int, int], token: int | None = None) -> Image:
    with _LOCK:
        image = _ALIVE.setdefault(key, Image(url, key, size))
        if token is not None:
            # It comes from the trainer's process, with prompts that hold this id.
            image.token, _KEYS[token] = token, key
    return image


def read_image(given: Any, folder: Path | None = Path(), may_fetch: bool = False) -> Image:
    """The image of a URL, a path, bytes, a Pillow image, an array, or `{bytes, path}` as `datasets` writes it.

    A path counts from `folder`, and is refused without one.
    """
    if isinstance(given, Image):
        return given
    if isinstance(given, Mapping):
        given = next((given[name] for name in ("bytes", "image", "image_url", "url", "path") if given.get(name)), None)
        return read_image(given, folder, may_fetch)
    if isinstance(given, str) and given.startswith("data:"):
        return Image.of(given)
    try:
        return Image.of(_data_url(_file_of(given, folder, may_fetch)))
    except ImageError as error:
        raise ImageError(f"{given!s:.200}: {error}" if isinstance(given, str | PathLike) else str(error)) from None


def _file_of(given: Any, folder: Path | None, may_fetch: bool) -> bytes:
    from PIL import Image as PillowImage

    if isinstance(given, bytes):
        return given
    try:
        if isinstance(given, np.ndarray | PillowImage.Image):
            return as_png(_upright_rgb(PillowImage.fromarray(given) if isinstance(given, np.ndarray) else given))
        if not isinstance(given, str | PathLike):
            raise ImageError(f"an image must be a path, bytes, a data URL, an array or Pillow's, not {given!r:.60}.")
        if isinstance(given, str) and urlsplit(given).scheme in ("http", "https"):
            return _fetched(given, may_fetch)
        if folder is None:
            raise ImageError("an image must come as a data URL here.")
        name = str(given).strip().removeprefix("file://").replace("\\", "/")
        with (folder / Path(name).expanduser()).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, TypeError) as error:
        raise ImageError(f"the image cannot be read ({error}). Correct it, or leave it out.") from None


def _fetched(url: str, may_fetch: bool) -> bytes:
    from urllib.request import urlopen

    if not may_fetch:
        raise ImageError("images on the web are not fetched. Download it, or set data.fetch_images=true.")
    with urlopen(url, timeout=FETCH_SECONDS) as response:
        return bytes(response.read(MAX_BYTES + 1))


def as_png(pixels: "Pixels") -> bytes:
    pixels.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def _data_url(content: bytes) -> str:
    with _opened(content) as file:
        kind = "jpeg" if file.format == "MPO" else str(file.format).lower()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _content(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise ImageError("the image's data URL is not in base64.") from None


@contextmanager
def _opened(content: bytes) -> Iterator["Pixels"]:
    from PIL import Image as PillowImage

    too_large = ImageError(f"the image is over the limit of {MAX_PIXELS:,} pixels and 128 MiB. Scale it down.")
    try:
        with PillowImage.open(io.BytesIO(content), formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS or len(content) > MAX_BYTES:
                raise too_large
            yield file
    except ImageError:
        raise
    except PillowImage.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        raise ImageError(f"the image is damaged, or is none of {', '.join(FORMATS)}. Save it anew.") from None


def _as_seen(content: bytes) -> "Pixels":
    with _opened(content) as file:
        return _upright_rgb(file)


def _upright_rgb(pixels: "Pixels") -> "Pixels":
    """The image as a viewer shows it: turned as its camera says, and on white where it is transparent."""
    from PIL import Image as PillowImage
    from PIL import ImageOps

    pixels = ImageOps.exif_transpose(pixels)
    if pixels.mode.startswith("I"):
        # Pillow would clip a 16-bit scan to white.
        pixels = PillowImage.fromarray((np.asarray(pixels).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if pixels.has_transparency_data:
        pixels = PillowImage.alpha_composite(PillowImage.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
    pixels = pixels.convert("RGB")
    pixels.info.clear()
    return pixels
