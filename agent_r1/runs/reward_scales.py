"""The scales of a run's rewards, kept in its folder so that a resumed run scores as an unbroken one does."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agent_r1 import files
from agent_r1.episodes.outcomes import RewardScale, RewardScales
from agent_r1.errors import Notify, RunError
from agent_r1.runs.folder import SCALES_FILE, RunFolder
from agent_r1.runs.manifest import measured_since
from agent_r1.runs.report import NO_ACCURACY

BEFORE_ANY_STEP = -1


def scales_at(run: Path, step: int) -> RewardScales:
    """The run's reward scales as they were after this step and its validation."""
    latest = {line["source"]: line["scale"] for line in _lines_until(run / SCALES_FILE, step)}
    return RewardScales({source: RewardScale(**scale) for source, scale in latest.items()})


def copy_scales(run: RunFolder, evaluation: RunFolder, step: int) -> None:
    """Give an evaluation the run's reward scales, since its own few rewards may falsely look like a 0 to 1 scale."""
    if lines := _lines_until(run.path / SCALES_FILE, step):
        _write_lines(evaluation.path / SCALES_FILE, [line | {"step": BEFORE_ANY_STEP} for line in lines])


def forget_scales(folder: RunFolder, step: int) -> None:
    """Reset the reward scales at this step, for a run that resumes with what may be another reward."""
    lines = _lines_until(file := folder.path / SCALES_FILE, step)
    if sources := dict.fromkeys(line["source"] for line in lines):
        _write_lines(file, lines + [{"step": step, "source": each, "scale": asdict(RewardScale())} for each in sources])


class RewardScaleLog:
    """Logs each change of a source's reward scale. It starts from the scales at the folder's newest checkpoint."""

    def __init__(self, folder: RunFolder, notify: Notify) -> None:
        self._folder, self._notify = folder, notify
        step, file = max(folder.checkpoint_steps(), default=BEFORE_ANY_STEP), folder.path / SCALES_FILE
        if file.exists():
            _write_lines(file, _lines_until(file, step))
        self.scales = scales_at(folder.path, step)
        self._written = scales_at(folder.path, step).by_source

    def record(self, step: int) -> None:
        for source, scale in self.scales.by_source.items():
            if scale == (before := self._written.get(source, RewardScale())):
                continue
            if before.has_accuracy and not scale.has_accuracy and self._withdraw_accuracy(source):
                self._notify(f"The accuracies that were shown for {source} are withdrawn. {NO_ACCURACY}")
            self._folder.append(SCALES_FILE, [{"step": step, "source": source, "scale": asdict(scale)}])
            self._written[source] = RewardScale(**asdict(scale))

    def _withdraw_accuracy(self, source: str) -> bool:
        """Remove the accuracies logged while a source's rewards looked like 0 to 1. Returns whether there were any."""
        # Earlier figures were measured with another reward, or by an earlier release.
        since = measured_since(self._folder.path)
        for path in self._folder.rollouts_after(since - 1):
            _clear_verdicts(path, source)
        prefixes, lines = (f"val-core/{source}/acc/", f"source/{source}/acc", "reward/acc"), self._folder.metrics()
        kept = [
            {name: value for name, value in line.items() if line["step"] < since or not name.startswith(prefixes)}
            for line in lines
        ]
        if kept != lines:
            _write_lines(self._folder.path / "metrics.jsonl", kept)
        return kept != lines


def _clear_verdicts(path: Path, source: str) -> None:
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        if "source" not in schema.names or source not in file.read(["source"])["source"].to_pylist():
            return
        with files.atomic(path) as partial, pq.ParquetWriter(partial, schema, compression="zstd") as writer:
            for number in range(file.num_row_groups):
                rows = file.read_row_group(number)
                verdicts = pc.if_else(pc.equal(rows["source"], source), pa.scalar(None, pa.bool_()), rows["is_correct"])
                writer.write_table(rows.set_column(schema.names.index("is_correct"), "is_correct", verdicts))


def _lines_until(file: Path, step: int) -> list[dict[str, Any]]:
    # What follows the last newline is a line that a crash cut short.
    texts = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    try:
        return [line for line in map(json.loads, texts) if line["step"] <= step]
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{file} is damaged. Restore it, or remove it to learn the scales anew.") from error


def _write_lines(file: Path, lines: list[dict[str, Any]]) -> None:
    files.write_text(file, "".join(json.dumps(line) + "\n" for line in lines))
