"""Rows from parquet, JSON, JSONL and CSV files, as people and spreadsheets save them."""

import csv
import filecmp
import gzip
import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.data.columns import is_blank, with_known_names
from agent_r1.data.csv_rows import csv_rows
from agent_r1.data.json_rows import json_rows
from agent_r1.data.nested import from_arrow
from agent_r1.errors import DataError
from agent_r1.files import atomic

Record = dict[str, Any]
"""A row, by column."""
Located = tuple[str, Record]
"""Where a row stands in its file, such as "line 7", and the row."""

FORMAT_KEY = b"agent_r1_format"
"""The key of the parquet metadata that marks a prepared file."""
FORMAT_VERSION = 1
GZIP = ".gz"
PREVIOUS = ".previous"
PARQUET_BATCH_ROWS = 512


class Table(NamedTuple):
    source: str
    """The table's name in error messages."""
    label: str
    """The prefix of its tasks' ids."""
    rows: list[Located]


def read_rows(path: Path, columns: Collection[str]) -> list[Located]:
    """The rows of a parquet, JSON or CSV file, as `iter_rows` gives them."""
    return list(iter_rows(path, columns))


def iter_rows(path: Path, columns: Collection[str], default_suffix: str = "") -> Iterator[Located]:
    """The rows that are not empty, streamed.

    `columns` are the names that the caller knows, matched in any letter case and spacing. A file of an unknown kind is
    read as if it ended in `default_suffix`.
    """
    if not path.is_file():
        raise DataError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give the path of a file.")
    reader = READERS.get(table_suffix(path)) or READERS.get(default_suffix)
    if reader is None:
        raise DataError(
            f"{path} is of an unknown kind. Give a file whose name ends in {', '.join(READERS)}. "
            f"All but parquet may have {GZIP} after that."
        )
    is_empty = True
    try:
        for place, found in reader(path, columns) if path.stat().st_size else ():
            row = _name_columns(found, columns, path, place)
            if not all(map(is_blank, row.values())):
                is_empty = False
                yield place, row
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, pa.ArrowException, csv.Error, json.JSONDecodeError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    if is_empty:
        raise DataError(f"{path} is empty. Give a file with at least one row.")


def table_suffix(path: PurePath) -> str:
    """The ending that gives a file's format: ".csv" for a.CSV and for a.csv.gz."""
    inner = PurePath(path.stem).suffix.lower()
    return inner if path.suffix.lower() == GZIP and inner != ".parquet" else path.suffix.lower()


def table_stem(path: PurePath) -> str:
    """A file's name without its format's ending and any `.gz`."""
    return PurePath(path.stem).stem if path.suffix.lower() == GZIP else path.stem


def write_rows(rows: Sequence[Record], path: Path) -> None:
    """Write prepared data as parquet. The file appears whole or not at all.

    A file of the user's is never replaced. One that was prepared earlier, with other rows, is kept beside it.
    """
    require_replaceable([path])
    table = _prepared_table(rows)
    with atomic(path) as partial:
        pq.write_table(table, partial)
        if path.exists() and not filecmp.cmp(partial, path, shallow=False):
            keep_earlier(path)


def rewrite_rows(rows: Sequence[Record], path: Path) -> None:
    """Write rows as parquet over an earlier file, keeping no backup. It is for a file of our own that only grows."""
    with atomic(path) as partial:
        pq.write_table(_prepared_table(rows), partial)


def _prepared_table(rows: Sequence[Record]) -> pa.Table:
    return pa.Table.from_pylist(list(rows)).replace_schema_metadata({FORMAT_KEY: str(FORMAT_VERSION)})


def require_replaceable(targets: Iterable[Path], sources: Collection[Path] = ()) -> None:
    """Refuse targets that are the user's own files. Call it before writing any, so that none is half done."""
    for target in filter(Path.exists, targets):
        if any(source.exists() and target.samefile(source) for source in sources):
            raise DataError(f"{target} is the source, and would be overwritten. Choose another --local_save_dir.")
        try:
            is_ours = FORMAT_KEY in (pq.read_schema(target).metadata or {})
        except (OSError, pa.ArrowException):
            is_ours = False
        if not is_ours:
            raise DataError(
                f"{target} exists, and agent_r1 did not prepare it. Move it away, or choose another --local_save_dir."
            )


def keep_earlier(path: Path) -> None:
    """Move a prepared file to a hidden folder, where no run looks for tasks."""
    places = (path.parent / PREVIOUS / str(number) / path.name for number in count(1))
    aside = next(place for place in places if not place.exists())
    aside.parent.mkdir(parents=True, exist_ok=True)
    path.rename(aside)
    print(f"The earlier {path.name} is now in {aside.parent}")


def _name_columns(row: Any, columns: Collection[str], path: Path, place: str) -> Record:
    if not isinstance(row, dict):
        raise DataError(f"{path}, {place}: a row must be an object with named fields, but this is {row!r:.60}.")
    try:
        return with_known_names(row, columns)
    except ValueError as error:
        raise DataError(f"{path}, {place}: {error}") from error


def _read_parquet(path: Path, columns: Collection[str]) -> Iterator[Located]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if int((file.schema_arrow.metadata or {}).get(FORMAT_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
            raise DataError(f"{path} was prepared by a newer agent_r1. Upgrade, or prepare it again.")
        convert = {field.name: from_arrow(field.type) for field in file.schema_arrow}
        rows = (row for batch in file.iter_batches(PARQUET_BATCH_ROWS) for row in batch.to_pylist())
        yield from numbered({name: convert[name](value) for name, value in row.items()} for row in rows)


def numbered(rows: Iterable[Any]) -> Iterator[Located]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _open_text(path: Path, newline: str | None = None) -> TextIO:
    if path.suffix.lower() == GZIP:
        return gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)
    return path.open(encoding="utf-8-sig", newline=newline)


def _read_json(path: Path, columns: Collection[str]) -> Iterator[Located]:
    with _open_text(path) as file:
        yield from json_rows(file, path)


def _read_csv(path: Path, columns: Collection[str]) -> Iterator[Located]:
    with _open_text(path, newline="") as file:
        yield from csv_rows(file, path, tuple(columns), "\t" if table_suffix(path) == ".tsv" else ",")


READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Located]]] = {
    ".parquet": _read_parquet,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
