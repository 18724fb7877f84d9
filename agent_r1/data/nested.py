"""Converting nested values from parquet, CSV cells and numpy to plain lists and dicts."""

import ast
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from agent_r1.data.columns import is_blank

PRINTED_BY_PYTHON = re.compile(r"\[?\{'[^']*': .*\}\]?|\['[^']*'(, .*)?\]", re.DOTALL)


class Struct(dict[str, Any]):
    """A parquet struct as a dict without its null fields, for which `struct[name]` still gives None.

    Parquet cannot tell a null field from an absent one.
    """

    nulls: Collection[str] = ()

    def __missing__(self, name: str) -> None:
        if name not in self.nulls:
            raise KeyError(name)


def from_arrow(kind: pa.DataType) -> Callable[[Any], Any]:
    """A function that turns a value of this Arrow type, as `to_pylist` gives it, into the one that was written."""
    convert = _converter(kind)
    return lambda value: None if value is None else convert(value)


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    if pa.types.is_struct(kind):
        fields = {field.name: from_arrow(field.type) for field in kind}
        # A field that no row fills was written as a null.
        optional = {field.name for field in kind if not pa.types.is_null(field.type)}
        return lambda value: _struct({name: fields[name](each) for name, each in value.items()}, optional)
    if pa.types.is_map(kind):
        item = from_arrow(kind.item_type)
        return lambda pairs: {key: item(each) for key, each in pairs}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = from_arrow(kind.value_type)
        return lambda values: [item(each) for each in values]
    return json.loads if getattr(kind, "extension_name", "") == "arrow.json" else lambda value: value


def _struct(fields: dict[str, Any], optional: set[str]) -> dict[str, Any]:
    if not (nulls := [name for name, value in fields.items() if value is None and name in optional]):
        return fields
    struct = Struct({name: value for name, value in fields.items() if name not in nulls})
    struct.nulls = nulls
    return struct


def from_numpy(value: Any) -> Any:
    """The value with numpy's arrays and scalars as plain lists and numbers. pandas gives a list as an array."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) is dict:
        return {key: from_numpy(each) for key, each in value.items()}
    return [from_numpy(each) for each in value] if type(value) is list else value


def decode_json_columns(rows: Sequence[dict[str, Any]], texts: Collection[str]) -> None:
    """Decode, in place, each column outside `texts` whose filled cells are all lists or objects written as text.

    "[1, 2]" among other answers stays a text.
    """
    for column in {name for row in rows for name in row}.difference(texts):
        filled = [row for row in rows if not is_blank(row.get(column))]
        if filled and all(row[column].startswith(("[", "{")) for row in filled):
            with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
                for row, value in zip(filled, [_decoded(row[column]) for row in filled], strict=True):
                    row[column] = value


def _decoded(cell: str) -> Any:
    """Parse a cell as JSON, or as a Python literal, which is how pandas writes a list or a dict."""
    return ast.literal_eval(cell) if PRINTED_BY_PYTHON.fullmatch(cell) else json.loads(cell)
