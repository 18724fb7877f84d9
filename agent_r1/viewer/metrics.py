"""metrics.jsonl, read as it grows, and its curves."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.lib.stride_tricks import sliding_window_view

from agent_r1.errors import RunError
from agent_r1.runs.diagnosis import Diagnosis, Finding
from agent_r1.runs.tail import Tail
from agent_r1.viewer.files import RunFiles

NAME = "metrics.jsonl"
MAX_POINTS = 1000
"""The most points of a curve. A longer one is drawn as the means of equal stretches."""

Columns = dict[str, np.ndarray]
"""For each numeric metric, its value on each line, or NaN."""


class MetricsLog:
    _table: pa.Table
    _diagnosis: Diagnosis

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._tail = Tail(self._start_over)
        self._start_over()

    def read(self) -> tuple[Columns, list[Finding]]:
        with self._lock:
            for block in self._tail.new_blocks(self._files.locate(NAME)):
                new = self._parse(block)
                self._table = pa.concat_tables([self._table, new], promote_options="default")
                columns = _columns(new)
                self._diagnosis.extend(Line(columns, index) for index in range(len(new)))
            return _columns(self._table), self._diagnosis.findings()

    def _start_over(self) -> None:
        self._table = pa.schema({"step": pa.float64()}).empty_table()
        self._diagnosis = Diagnosis()

    def _parse(self, lines: bytes) -> pa.Table:
        try:
            table = _read_lines(lines)
            if "step" not in table.column_names or table["step"].null_count or table["step"].type != pa.int64():
                raise ValueError("a line has no whole number as its step")
        except (pa.ArrowException, ValueError) as error:
            raise RunError(f"Cannot read {self._files.path / NAME}: {error}. Fix or remove that line.") from error
        numeric = (field.name for field in table.schema if field.type in (pa.int64(), pa.float64()))
        return pa.table({name: table[name].cast(pa.float64(), safe=False) for name in numeric})


def _columns(table: pa.Table) -> Columns:
    return {name: table[name].to_numpy() for name in table.column_names}


def _read_lines(lines: bytes) -> pa.Table:
    try:
        return pyarrow.json.read_json(pa.BufferReader(lines))
    except pa.ArrowInvalid:
        # Python writes NaN and Infinity, which Arrow's reader refuses.
        strict = "\n".join(map(_strict_json, filter(bytes.strip, lines.splitlines())))
        return pyarrow.json.read_json(pa.BufferReader(strict.encode()))


def _strict_json(line: bytes) -> str:
    try:
        return json.dumps(json.loads(line, parse_constant=lambda name: None))
    except ValueError:
        raise ValueError(f"the line that begins {line[:40].decode(errors='replace')!r} is not JSON") from None


@dataclass(slots=True)
class Line(Mapping[str, float]):
    """A line of the file, read from the columns: a dict for each line of a long run would take seconds."""

    columns: Columns
    index: int

    def __getitem__(self, name: str) -> float:
        if math.isnan(value := self.columns[name].item(self.index)):
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.columns if name in self)

    def __len__(self) -> int:
        return sum(name in self for name in self.columns)


def curves(columns: Columns, measured_since: int) -> dict[str, dict[str, Any]]:
    """Each metric's curve. Its `first` is the earliest value that can be set beside the last, if there is one."""
    found = {}
    for name, values in columns.items():
        if name.startswith("termination/") and "reward/mean" in columns:
            # An ending that no episode had is left out of that iteration's line.
            values = np.where(np.isnan(values) & ~np.isnan(columns["reward/mean"]), 0.0, values)
        if name != "step" and (known := np.isfinite(values)).any():
            comparable = values[known & (columns["step"] >= measured_since)]
            first = comparable[0] if len(comparable) > 1 else None
            found[name] = _curve(columns["step"][known], values[known]) | {"first": first}
    return found


def _curve(steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    width = -(-len(values) // MAX_POINTS)
    starts = np.arange(0, len(values), width)
    ends = np.minimum(starts + width, len(values))
    means = np.add.reduceat(values, starts) / (ends - starts)
    curve = {"x": steps[ends - 1].tolist(), "y": means.tolist(), "width": width, "last": values[-1]}
    if width == 1:
        return curve
    # Each stretch also gives the one iteration that stands out from its surroundings, so that a dip can be opened.
    medians = np.median(sliding_window_view(np.pad(means, 2, "edge"), 5), axis=1)
    oddness = np.pad(np.abs(values - medians.repeat(ends - starts)), (0, -len(values) % width), constant_values=-1)
    odd = starts + oddness.reshape(-1, width).argmax(1)
    return curve | {"raw": {"x": steps[odd].tolist(), "y": values[odd].tolist()}}
