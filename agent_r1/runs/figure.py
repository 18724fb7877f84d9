"""Runs' curves with their bands, as a figure for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from agent_r1.errors import ConfigError, RunError, install_advice, suggest
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.manifest import measured_since
from agent_r1.runs.report import wilson
from agent_r1.runs.results import Scores

Seeds = Sequence[tuple[RunFolder, Mapping[str, Scores]]]
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which the colour-blind can tell apart."""
DASHES = ("-", "--", "-.", ":")
PANEL_INCHES = (3.4, 2.5)


def save_figure(groups: Mapping[str, Seeds], path: Path, metric: str | None) -> None:
    """A band is one standard deviation over seeds or, for one seed's accuracy, its 95% interval."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter
    except ImportError:
        raise ConfigError(f"A figure needs matplotlib. {install_advice('figures')}") from None
    known = {name for seeds in groups.values() for folder, _ in seeds for line in folder.metrics() for name in line}
    if metric and metric not in known:
        raise RunError(f"No run has the metric '{metric}'. {suggest(metric, known)}")
    usual = sorted(name for name in known if name.startswith("val-core/")) or sorted(known & {"reward/mean"})
    names = [metric] if metric else usual or ["actor/loss"]
    # Publishers refuse Type 3 fonts, and a run's name is no formula.
    with rc_context({"font.size": 8, "pdf.fonttype": 42, "ps.fonttype": 42, "text.parse_math": False}):
        figure = Figure((PANEL_INCHES[0] * len(names), PANEL_INCHES[1]), layout="constrained")
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for number, (label, seeds) in enumerate(groups.items()):
                steps, means, low, high = curve(seeds, name)
                colour, marker = COLOURS[number % len(COLOURS)], "o" if len(steps) < 12 else ""
                axes.plot(
                    steps, means, DASHES[number % len(DASHES)], c=colour, marker=marker, ms=3, lw=1.2, label=label
                )
                axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
            is_accuracy = name.startswith("val-core/")
            axes.set(xlabel="Iteration", ylabel=f"Accuracy on {_source(name)}" if is_accuracy else name)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            if is_accuracy:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", linewidth=0.4, alpha=0.4)
        figure.legend(figure.axes[0].lines, list(groups), frameon=False, loc="outside lower center", fontsize=7)
        try:
            figure.savefig(path, dpi=300)
        except ValueError as error:
            raise ConfigError(f"Cannot write {path}: {error}") from None


def curve(seeds: Seeds, name: str) -> tuple[np.ndarray, ...]:
    """The steps that all seeds have, with the mean and the band's two edges at each."""
    by_step = defaultdict(list)
    for folder, _ in seeds:
        since = measured_since(folder.path) if name.startswith("val-") else 0
        for line in folder.metrics():
            if name in line and line["step"] >= since:
                by_step[line["step"]].append(line[name])
    steps = np.array(sorted(step for step, values in by_step.items() if len(values) == len(seeds)))
    values = np.array([by_step[step] for step in steps]).reshape(len(steps), len(seeds))
    means, scores = values.mean(1), seeds[0][1].get(_source(name))
    if len(seeds) == 1 and scores:
        return steps, means, *np.array([wilson(each, len(scores.tasks)) for each in means]).reshape(-1, 2).T
    spread = values.std(1, ddof=1) if len(seeds) > 1 else 0
    return steps, means, means - spread, means + spread


def _source(metric: str) -> str:
    return metric.removeprefix("val-core/").rpartition("/acc/")[0]
