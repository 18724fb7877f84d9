"""A corpus: a JSON object {title, text} per line. It stays on disk; memory holds 8 bytes per passage."""

import codecs
import hashlib
import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from agent_r1.data.columns import as_text, with_known_names
from agent_r1.errors import DataError


class Passage(NamedTuple):
    id: int
    title: str
    text: str


class Corpus:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets = array("q")
        digest, offset = hashlib.sha256(), 0
        try:
            with path.open("rb") as file:
                for line in file:
                    if content := line.removeprefix(codecs.BOM_UTF8).strip():
                        self._offsets.append(offset)
                        digest.update(content)
                    offset += len(line)
        except OSError as error:
            raise DataError(f"Cannot read the corpus {path}: {error.strerror}.") from error
        if not self._offsets:
            raise DataError(f"{path} is empty. A corpus has a JSON object with title and text on each line.")
        self.sha256 = digest.hexdigest()
        self.read([0, len(self) - 1])

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, ids: Iterable[int]) -> list[Passage]:
        passages = []
        with self.path.open("rb") as file:
            for number in ids:
                file.seek(self._offsets[number])
                passages.append(self._parse(number, file.readline()))
        return passages

    def _parse(self, number: int, line: bytes) -> Passage:
        try:
            row = with_known_names(json.loads(line.decode("utf-8-sig")), ("title", "text"))
            return Passage(number, as_text(row["title"]), as_text(row["text"]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{self.path}, passage {number + 1}: each line must be a JSON object in UTF-8 whose title and text are "
                f"strings ({error!r:.100}). Fix the line, or fetch or build the corpus again."
            ) from None
