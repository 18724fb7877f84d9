"""Sweeps: several runs from one command, and a table of their results."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from agent_r1.config.load import MAX_RUNS, choices_in, load_config
from agent_r1.config.schema import Config
from agent_r1.data.task_split import VALIDATION_TASKS
from agent_r1.errors import AgentR1Error, ConfigError, RunError
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.naming import run_directory
from agent_r1.runs.terminal import Terminal, accuracies

SEED = "trainer.seed="
Varied = tuple[str, ...]


def sweep_configs(overrides: Sequence[str], conf: str | None) -> dict[Varied, Config]:
    """Each run's config, by the overrides that set it apart. All load first, so a typo in the last shows at once."""
    choices, configs = [choices_in(text) for text in overrides], {}
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise ConfigError(f"This sweep has over {MAX_RUNS} runs. Split it.")
    for chosen in product(*choices):
        varied = tuple(text for text, among in zip(chosen, choices, strict=True) if len(among) > 1)
        config = configs[varied] = load_config(chosen, conf)
        if config.trainer.default_local_dir:
            name = re.sub(r"[^\w.=,-]", "_", ",".join(varied))
            config.trainer.default_local_dir = str(Path(config.trainer.default_local_dir, name))
    if len({run_directory(config) for config in configs.values()}) < len(configs):
        raise ConfigError(
            "Some of these runs differ only in settings that keep a run's folder, such as the number of steps. "
            "Set trainer.default_local_dir, under which each gets its own."
        )
    return configs


def run_sweep(configs: dict[Varied, Config], train: Callable[[Config], Path]) -> None:
    terminal, failed = Terminal(), []
    results: dict[tuple[str, str], list[float]] = defaultdict(list)
    validations: dict[str, str] = {}
    for number, (varied, config) in enumerate(configs.items(), 1):
        terminal.say(f"Run {number} of {len(configs)}: {' '.join(varied)}", "bold")
        try:
            folder = RunFolder(train(config))
        except AgentR1Error as error:
            terminal.warn(f"This run failed, and the sweep goes on: {error}")
            failed.append(" ".join(varied))
            continue
        last, manifest = folder.metrics()[-1], folder.manifest()
        assert manifest is not None
        if manifest.is_unmeasured_at(last["step"]):
            failed.append(f"{' '.join(varied)} (not measured since it changed)")
            continue
        validations.setdefault(manifest.tasks[VALIDATION_TASKS], " ".join(varied))
        setting = " ".join(text for text in varied if not text.lstrip("+").startswith(SEED)) or "-"
        figures = {f"accuracy on {source}": value for source, value in accuracies(last).items()}
        fallback = next(name for name in ("reward/mean", "val-aux/loss", "actor/loss", "step") if name in last)
        for name, value in (figures or {fallback: last[fallback]}).items():
            results[setting, name].append(value)
    rows = [
        [*names, str(len(values)), f"{fmean(values):.3f}", f"{stdev(values):.3f}" if len(values) > 1 else "-"]
        for names, values in results.items()
    ]
    terminal.table(["Settings", "At the last step", "Seeds", "Mean", "Standard deviation"], rows)
    if len(validations) > 1:
        terminal.warn(
            f"These runs validate on different tasks, so they do not compare: {'; '.join(validations.values())}."
        )
    if failed:
        raise RunError(f"These runs failed, and are not in the table: {'; '.join(failed)}. The same command resumes.")
