"""Reading JSON lists and JSON Lines. The content decides which a file is, as tools write either under either name."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from agent_r1.errors import DataError

STREAM_FROM_CHARACTERS = 2**23
MAX_UNSTREAMED_CHARACTERS = 2**30
MAX_NESTING = 500
NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
REMEDY = "The file must be a list of objects, or hold one object per line."


def json_rows(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    head = file.read(STREAM_FROM_CHARACTERS)
    file.seek(0)
    if head.lstrip().startswith("["):
        rows = _parse(head, path) if len(head) < STREAM_FROM_CHARACTERS else _long_list(file, path)
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))
    # Files that were joined have a byte-order mark each.
    lines = enumerate((line.removeprefix("\ufeff") for line in file), 1)
    return ((f"line {number}", _parse(line, path, number)) for number, line in lines if line.strip())


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise DataError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). {REMEDY}") from None


def _long_list(file: TextIO, path: Path) -> Iterator[Any]:
    import ijson

    count = 0
    try:
        for row in _streamed_items(file.buffer, path):
            count += 1
            yield row
    except ijson.JSONError:
        # Unlike ijson, json takes the NaN that Python writes, and names the line of a fault.
        file.seek(0)
        text = file.read(MAX_UNSTREAMED_CHARACTERS)
        if file.read(1):
            raise DataError(f"{path}, row {count + 1}: not valid JSON, or it holds NaN. {REMEDY}") from None
        yield from islice(_parse(text, path), count, None)


def _streamed_items(file: BinaryIO, path: Path) -> Iterator[Any]:
    """Stream the items of a JSON list. The memory of `ijson.items` would grow with the square of the nesting."""
    import ijson

    _skip_byte_order_mark(file)
    builder, depth = ijson.ObjectBuilder(), 0
    for event, value in islice(ijson.basic_parse(file, buf_size=2**20), 1, None):
        depth += NESTING.get(event, 0)
        if depth > MAX_NESTING:
            raise DataError(f"{path} nests more than {MAX_NESTING} levels deep. {REMEDY}")
        if depth >= 0:
            builder.event(event, float(value) if type(value) is Decimal else value)
        if depth == 0:
            yield builder.value
            builder = ijson.ObjectBuilder()


def json_entries(path: Path, kind: type, form: str) -> Iterator[tuple[str, Any]]:
    """The keys and values of a file that is one large object, streamed. `form` says what the file must be like."""
    import ijson

    key = None
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            _skip_byte_order_mark(file)
            for key, value in ijson.kvitems(file, "", use_float=True):
                if not isinstance(value, kind):
                    raise DataError(f"{path}, {key:.40}: the value is {value!r:.60}. {form}")
                yield key, value
    except (ijson.JSONError, ValueError, RecursionError, OSError, EOFError, zlib.error) as error:
        place = f"after {key:.40}" if key else "at its start"
        raise DataError(f"{path} cannot be read {place} ({error!r:.100}). {form}") from None
    if key is None:
        raise DataError(f"{path} has no entries. {form}")


def _skip_byte_order_mark(file: BinaryIO | gzip.GzipFile) -> None:
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
