"""The rows of a CSV or TSV file, whatever its separator and the title above its header."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from agent_r1.data.columns import known_name
from agent_r1.errors import DataError

SEPARATORS = ",;\t|"
CODE_FENCE = "```"
"""A Markdown code fence, which may be the last line of a table that was copied from a chat."""
MAX_TITLE_LINES = 20
MAX_CONTENDER_CHARACTERS = 10_000
MAX_CELL_CHARACTERS = 2**24


class MissingHeader(DataError):
    pass


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    known: set[str]

    @property
    def is_spelled_out(self) -> bool:
        """Whether a known column is written with its exact name, as "task_id" is. "Task ID" may be part of a title."""
        return any(cell.lower() in self.known for cell in self.cells)


def csv_rows(file: TextIO, path: Path, columns: tuple[str, ...], usual_separator: str) -> Iterator[tuple[str, dict]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    header = _find_header(file, path, columns, usual_separator)
    width = len(header.cells)
    for place, cells in _cells_below(header, file, path):
        if any(cells[width:]):
            raise DataError(
                f"{path}, {place}: {len(cells)} cells under {width} column names. "
                f"Put quotes around a value that contains {header.separator!r}."
            )
        if cells[:1] == [CODE_FENCE] and not any(cells[1:]):
            continue
        # Files that were joined repeat their header, each with its own byte-order mark.
        if width == 1 or [cell.lstrip("\ufeff").strip('"') for cell in cells] != header.cells:
            yield place, {name: cell for name, cell in zip(header.cells, cells, strict=False) if name}


def _cells_below(header: _Header, file: TextIO, path: Path) -> Iterator[tuple[str, list[str]]]:
    file.seek(0)
    reader = csv.reader(islice(file, header.line, None), delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line
    try:
        for cells in reader:
            line = header.line + reader.line_num
            yield f"line {line}", [cell.strip() for cell in cells]
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line + 1}: the row cannot be read ({error}). A value that starts with a quote must end "
            f"with one, with those inside it doubled, and have at most {MAX_CELL_CHARACTERS:,} characters."
        ) from error


def _find_header(file: TextIO, path: Path, columns: tuple[str, ...], usual_separator: str) -> _Header:
    """Find the header: the first line that names a known column, unless a later one names those and more.

    A title above the header may name some too.
    """
    best = _Header(0, usual_separator, [], set())
    for number, line in enumerate(islice(file, MAX_TITLE_LINES + 1), 1):
        if best.known and (len(line) > MAX_CONTENDER_CHARACTERS or line.count('"') % 2):
            break  # This is data, and an open quote may hide lines that look like a header.
        for separator in dict.fromkeys(usual_separator + SEPARATORS):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            known = {name for cell in cells if (name := known_name(cell, columns))}
            if known > best.known or (len(known) > len(best.known) and not best.is_spelled_out):
                best = _Header(number, separator, cells, known)
    if not best.known:
        file.seek(0)
        first = next((line.strip() for line in file if line.strip()), "")
        problem = (
            "has no header line"
            if re.search(r"(^|[,;\t|])[ \"]*\d", first)
            else "has none of the columns that are read"
        )
        raise MissingHeader(
            f"{path} {problem}: it starts with {first!r:.100}. Name its columns out of: {', '.join(columns)}."
        )
    if len(set(names := list(filter(None, best.cells)))) < len(names):
        raise DataError(f"{path}, line {best.line}: a column name appears twice. Rename one.")
    return best
