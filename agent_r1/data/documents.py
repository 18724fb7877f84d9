"""Text documents, cut into passages."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent_r1.errors import DataError

SUFFIXES = (".txt", ".md", ".markdown", ".rst")
MAX_BYTES = 2**26


def read_passages(names: Sequence[str], size: int) -> list[str]:
    paths = [path for name in names for path in _documents(Path(name).expanduser())]
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise DataError(f"{', '.join(names)}: over {MAX_BYTES // 2**20} MiB of documents. Give fewer.")
    passages = [passage for path in paths for passage in _passages(_read(path), size)]
    if not passages:
        raise DataError(f"{', '.join(names)}: there is no text. Give documents that end in {', '.join(SUFFIXES)}.")
    return passages


def _documents(path: Path) -> list[Path]:
    if path.is_dir():
        visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
        return sorted(p for p in visible if p.suffix.lower() in SUFFIXES and p.is_file())
    if not path.exists():
        raise DataError(f"{path} does not exist. Check task_reader.data_generation.document_path.")
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(f"{path} is of an unknown kind. Convert it to text that ends in {', '.join(SUFFIXES)}.")
    return [path]


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    return text


def _passages(text: str, size: int) -> Iterator[str]:
    """Cut a text into passages of whole lines, up to `size` characters each. A longer line is cut between words."""
    passage = ""
    for line in map(str.rstrip, text.splitlines()):
        for piece in [line] if len(line) <= size else textwrap.wrap(line, size):
            if len(passage) + len(piece) > size:
                yield from filter(None, [passage.strip()])
                passage = ""
            passage += f"{piece}\n"
    yield from filter(None, [passage.strip()])
