"""Comparing runs, evaluations and sweeps."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from agent_r1.config.effects import with_defaults
from agent_r1.errors import RunError
from agent_r1.runs import table_formats
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.manifest import shown
from agent_r1.runs.paired import Difference, difference, matching
from agent_r1.runs.results import Scores, read_scores

SEED = "trainer.seed"
SWEEP_FILE = "sweep.json"
SWEEP_VERSION = 1
WITHOUT_VALIDATION = ("reward/mean", "val-aux/loss", "actor/loss")
HEADER = ("Run", "Measure", "Seeds", "Mean", "Standard deviation", "Count", "95% interval", "Against the first")


@dataclass(frozen=True)
class Measured:
    """A run at one step."""

    name: str
    folder: RunFolder
    step: int
    scores: dict[str, Scores]
    made_from: dict[str, Any]

    @classmethod
    def of(cls, name: str, path: Path, step: int | None) -> "Measured":
        folder = RunFolder(path)
        folder.require_own_format()
        steps = [line["step"] for line in folder.metrics()]
        validated = [int(file.stem[4:]) for file in path.glob("rollouts/val_*.parquet")]
        if not steps or step not in (None, *validated):
            known = f"It validated at: {', '.join(map(str, sorted(validated)))}." if validated else "Let it finish."
            raise RunError(f"{path} has no {'results' if step is None else f'validation at step {step}'}. {known}")
        # A validation before training says nothing of a run that has trained since.
        own = step if step is not None else max(validated, default=0) or steps[-1]
        made_from: dict[str, Any] = {}
        if manifest := folder.manifest():
            if step is None and manifest.is_unmeasured_at(own):
                raise RunError(
                    f"{path} has not been measured since it changed. Add trainer.val_only=true to its command."
                )
            made_from = with_defaults(manifest.settings) | {f"the {key}": own for key, own in manifest.tasks.items()}
            # By name, since each run has its own copy of a model's files.
            for key, file in sorted((manifest.code or {}).items()):
                made_from.setdefault(f"the content of {Path(key).name}", []).append(file[0])
            made_from |= {f"the weights of {key}": own for key, own in manifest.weights.items()}
        return cls(name, folder, own, read_scores(path, own), made_from | {"the step": own})

    def figures(self) -> dict[str, tuple[float, str | None]]:
        """Each figure by its name, with its source if it is from a validation."""
        if not self.scores:
            last = self.folder.metrics()[-1]
            return {name: (last[name], None) for name in WITHOUT_VALIDATION if name in last}
        return {
            ("accuracy" if own.has_accuracy else "reward") + f" on {source}" * bool(source): (own.mean, source)
            for source, own in self.scores.items()
        }


@dataclass(frozen=True)
class ComparisonRow:
    """One figure of one run, or of several that differ only in their seeds."""

    run: str
    measure: str
    values: list[float]
    """The figure for each seed."""
    count: str = ""
    interval: tuple[float, float] | None = None
    difference: Difference | None = None
    """This run less the first, if both have one seed and the same tasks."""

    def _cells(self) -> list[str]:
        def figure(value: float) -> str:
            return f"{value:.1%}" if self.measure.startswith("accuracy") else f"{value:.3f}"

        spread = figure(stdev(self.values)) if len(self.values) > 1 else ""
        figures = [str(len(self.values)), figure(fmean(self.values)), spread, self.count]
        return [
            self.run,
            self.measure,
            *figures,
            " to ".join(map(figure, self.interval or ())),
            str(self.difference or ""),
        ]


class Comparison:
    """What `compare` found. `rows` has the figures, and `differences` the ways in which the manifests differ."""

    def __init__(self, runs: Sequence[Measured]) -> None:
        keys = sorted({key for run in runs for key in run.made_from})
        values = {key: [shown(run.made_from.get(key)) for run in runs] for key in keys}
        differing = [key for key in keys if len({json.dumps(run.made_from.get(key)) for run in runs}) > 1]
        self.differences = {key: dict(zip((run.name for run in runs), values[key], strict=True)) for key in differing}
        self.unpaired: list[str] = []
        """The runs that were measured on other tasks than the first."""
        self._groups = _by_setting(runs, [key for key in differing if key != SEED])
        self.rows = [row for name, group in self._groups.items() for row in self._rows_of(name, group, runs[0])]
        if len(runs) == 2 and differing == [SEED]:
            self.rows = [*(row for run in runs for row in self._rows_of(run.name, [run], runs[0])), *self.rows]
        self.unpaired = list(dict.fromkeys(self.unpaired))

    def _rows_of(self, name: str, group: list[Measured], first: Measured) -> Iterator[ComparisonRow]:
        figures = [run.figures() for run in group]
        for measure, (_, source) in list(figures[0].items())[: None if group[0].scores else 1]:
            values, change = [each[measure][0] for each in figures if measure in each], None
            if source is None:
                yield ComparisonRow(name, measure, values)
                continue
            own = group[0].scores[source]
            if group[0] is not first and first.scores:
                theirs = matching(first.scores, group[0].scores, source)
                if (change := difference(theirs, own) if theirs else None) is None:
                    self.unpaired.append(name)
            if len(group) > 1:
                yield ComparisonRow(name, measure, values, f"{len(own.tasks)} tasks")
            else:
                # Between seeds there is a spread that no test over tasks sees.
                is_alone = [first] in self._groups.values() or len(self._groups) == 1
                yield ComparisonRow(name, measure, values, own.counts, own.interval, change if is_alone else None)

    def table(self, kind: str = "text") -> str:
        """The rows as `text`, `markdown`, `csv` or `latex`."""
        rows = [row._cells() for row in self.rows]
        kept = [at for at in range(len(HEADER)) if any(row[at] for row in rows)]
        return table_formats.written(kind, [[row[at] for at in kept] for row in (HEADER, *rows)])

    def save_figure(self, path: str | Path, metric: str | None = None) -> None:
        """Draw the runs' curves, by default of validation, in the format that the path ends in. It needs matplotlib."""
        from agent_r1.runs.figure import save_figure

        curves = {name: [(run.folder, run.scores) for run in group] for name, group in self._groups.items()}
        save_figure(curves, Path(path), metric)

    def __str__(self) -> str:
        lines = [self.table()]
        if self.unpaired:
            lines.append(
                f"Not paired, as they were measured on different tasks than the first: {'; '.join(self.unpaired)}."
            )
        lines += ["", "They differ in:"] if self.differences else []
        for key, own in self.differences.items():
            is_fingerprint = key.startswith("the ") and key != "the step"
            distinct = dict.fromkeys(map(str, own.values()))
            lines.append(f"  {key}" + ("" if is_fingerprint else f": {' | '.join(distinct)}"))
        return "\n".join(lines)


def _by_setting(runs: Sequence[Measured], keys: list[str]) -> dict[str, list[Measured]]:
    """The runs that differ only in their seeds, together. A seed may also decide what is held out."""
    groups: dict[str, list[Measured]] = defaultdict(list)
    for run in runs:
        setting = json.dumps([run.made_from.get(key) for key in keys])
        while any(other.made_from.get(SEED) == run.made_from.get(SEED) for other in groups[setting]):
            setting += "'"
        groups[setting].append(run)
    names = [_common_name(group) for group in groups.values()]
    pairs = zip(names, groups.values(), strict=True)
    return {name if names.count(name) == 1 else f"{name} ({at})": group for at, (name, group) in enumerate(pairs, 1)}


def _common_name(group: list[Measured]) -> str:
    names = [re.sub(r",? ?\+*trainer\.seed=\d+", "", run.name).strip(", ") or "-" for run in group]
    return group[0].name if len(group) == 1 else ", ".join(dict.fromkeys(names))


def compare(*results: str | Path) -> Comparison:
    """Compare runs, evaluations and sweeps, each by its last validation or, as `FOLDER@STEP`, by an earlier one.

    One run alone is compared with itself before training. Runs that differ only in their seeds are taken together.
    """
    places = [place for each in results for place in _places(each)]
    if not places:
        raise RunError("There is nothing to compare. Give the folders of runs, evaluations or sweeps.")
    paths = [path.absolute().parts for _, path, _ in places]
    shared = min(
        len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))), min(map(len, paths)) - 1
    )
    runs = [
        Measured.of((name or "/".join(parts[shared:])) + f"@{step}" * (step is not None), path, step)
        for (name, path, step), parts in zip(places, paths, strict=True)
    ]
    if len(runs) == 1 and (run := runs[0]).step and read_scores(run.folder.path, 0):
        manifest = run.folder.manifest()
        runs[:0] = [] if manifest and manifest.measured_since else [Measured.of(f"{run.name}@0", run.folder.path, 0)]
    return Comparison(runs)


def _places(given: str | Path) -> list[tuple[str, Path, int | None]]:
    path = Path(given).expanduser()
    if not path.exists() and (at := re.fullmatch(r"(.+)@(\d+)", str(path))):
        return [(name, own, int(at[2])) for name, own, _ in _places(at[1])]
    if (path / "run.json").is_file():
        return [("", path, None)]
    if (file := path / SWEEP_FILE).is_file():
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > SWEEP_VERSION:
                raise RunError(f"{file} was written by a newer agent_r1. Upgrade to open it.")
            return [(name, Path(os.path.normpath(path / own)), None) for name, own in stored["runs"].items()]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"{file} is damaged. Run the sweep's command again.") from error
    if inner := sorted(path.glob("*/run.json")):
        return [("", each.parent, None) for each in inner]
    raise RunError(f"{given} is no run, evaluation or sweep. Give a folder that `train` or `eval` has printed.")
