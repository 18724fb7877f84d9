"""metrics.jsonl, read as it grows, and its curves."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from agent_r1.errors import RunError
from agent_r1.viewer.files import RunFiles

NAME = "metrics.jsonl"
BLOCK_BYTES = 2**23
MAX_POINTS = 1000
"""Per curve. A longer one is drawn as the means of equal stretches."""

Columns = dict[str, np.ndarray]
"""For each numeric metric, its value on each line, or NaN."""


class MetricsLog:
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._start_over()

    def read(self) -> Columns:
        path = self._files.locate(NAME)
        with self._lock:
            if path.is_file():
                with path.open("rb") as file:
                    self._catch_up(file)
            else:
                self._start_over()
            table = self._table
        return {name: table[name].to_numpy() for name in table.column_names}

    def _start_over(self) -> None:
        self._table = pa.schema({"step": pa.float64()}).empty_table()
        self._offset, self._last_line = 0, b""

    def _catch_up(self, file: BinaryIO) -> None:
        # A resumed run rewrites the file's end. Lines hold timings, so one that is run again differs.
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:
            self._start_over()
            file.seek(0)
        while block := file.read(BLOCK_BYTES) + file.readline():
            # What follows the last newline is still being written.
            lines = block[: block.rfind(b"\n") + 1]
            if lines.strip():
                self._table = pa.concat_tables([self._table, self._parse(lines)], promote_options="default")
                self._last_line = lines[lines.rstrip().rfind(b"\n") + 1 :]
            else:
                self._last_line += lines
            self._offset += len(lines)
            if len(lines) < len(block):
                break

    def _parse(self, lines: bytes) -> pa.Table:
        try:
            table = _read_lines(lines)
            if "step" not in table.column_names or table["step"].null_count or table["step"].type != pa.int64():
                raise ValueError("a line has no whole number as its step")
        except (pa.ArrowException, ValueError) as error:
            raise RunError(f"Cannot read {self._files.path / NAME}: {error}. Mend or remove that line.") from error
        numeric = (field.name for field in table.schema if field.type in (pa.int64(), pa.float64()))
        return pa.table({name: table[name].cast(pa.float64(), safe=False) for name in numeric})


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


def curves(columns: Columns) -> dict[str, dict[str, Any]]:
    found = {}
    for name, values in columns.items():
        if name.startswith("termination/") and "reward/mean" in columns:
            # An ending that no episode had is left out of that iteration's line.
            values = np.where(np.isnan(values) & ~np.isnan(columns["reward/mean"]), 0.0, values)
        if name != "step" and (known := np.isfinite(values)).any():
            found[name] = _curve(columns["step"][known], values[known])
    return found


def _curve(steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    width = -(-len(values) // MAX_POINTS)
    starts = np.arange(0, len(values), width)
    ends = np.minimum(starts + width, len(values))
    means = np.add.reduceat(values, starts) / (ends - starts)
    return {"x": steps[ends - 1].tolist(), "y": means.tolist(), "width": width, "first": values[0], "last": values[-1]}
