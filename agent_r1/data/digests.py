"""Digests of values, which are the same in every process."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

ROWS_AT_ONCE = 2000
MAX_DEPTH = 50


def digest(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(as_json(value)).encode())


def rows_digest(rows: Sequence[Mapping[str, Any]]) -> str:
    state = xxh3_64()
    for start in range(0, len(rows), ROWS_AT_ONCE):
        state.update(json.dumps(rows[start : start + ROWS_AT_ONCE], default=as_json, skipkeys=True).encode())
    return state.hexdigest()


def as_json(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A JSON stand-in for any value, with no memory address in it and its sets and dicts in a fixed order."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return xxh3_64_hexdigest(value)
    if not depth:
        return type(value).__name__
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.tolist(), depth - 1)
    if isinstance(value, list | tuple):
        return [as_json(each, depth - 1) for each in value]
    if isinstance(value, Mapping | set | frozenset):
        members = value.items() if isinstance(value, Mapping) else value
        return sorted((as_json(each, depth - 1) for each in members), key=json.dumps)
    if is_dataclass(value) and not isinstance(value, type):
        return [as_json(getattr(value, field.name), depth - 1) for field in fields(value)]
    if " at 0x" not in (text := repr(value)):
        return text
    return [
        getattr(value, "__qualname__", type(value).__qualname__),
        as_json(getattr(value, "__dict__", None), depth // 4),
    ]
