"""Sweeps: several runs from one command, and a table of their results."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from agent_r1.config.load import MAX_RUNS, choices_in, load_config
from agent_r1.config.schema import Config
from agent_r1.data.digests import digest
from agent_r1.errors import AgentR1Error, ConfigError, RunError
from agent_r1.files import write_text
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.naming import run_directory
from agent_r1.runs.table_formats import SUFFIXES
from agent_r1.runs.terminal import Terminal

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
    # Imported here, so that a mistake in the settings shows at once.
    from agent_r1.runs.comparison import SWEEP_FILE, SWEEP_VERSION, compare

    terminal, failed, done = Terminal(), [], {}
    for number, (varied, config) in enumerate(configs.items(), 1):
        terminal.say(f"Run {number} of {len(configs)}: {(name := ' '.join(varied))}", "bold")
        try:
            folder = RunFolder(train(config))
        except AgentR1Error as error:
            terminal.warn(f"This run failed, and the sweep goes on: {error}")
            failed.append(name)
            continue
        if (manifest := folder.manifest()) and manifest.is_unmeasured_at(folder.metrics()[-1]["step"]):
            failed.append(f"{name} (not measured since it changed)")
        else:
            done[name] = folder.path
    if done:
        home = _home(configs)
        runs = {name: os.path.relpath(path, home) for name, path in done.items()}
        write_text(home / SWEEP_FILE, json.dumps({"format_version": SWEEP_VERSION, "runs": runs}, indent=1))
        comparison = compare(home)
        for suffix in (".md", ".csv"):
            write_text(home / f"table{suffix}", comparison.table(SUFFIXES[suffix]) + "\n")
        terminal.say(f"The sweep's table is in {home}.\n{comparison.table()}")
        if comparison.unpaired:
            terminal.warn(f"These runs validate on different tasks than the first: {'; '.join(comparison.unpaired)}.")
    if failed:
        raise RunError(f"These runs failed, and are not in the table: {'; '.join(failed)}. The same command resumes.")


def _home(configs: dict[Varied, Config]) -> Path:
    (varied, first), folders = next(iter(configs.items())), [run_directory(config) for config in configs.values()]
    if first.trainer.default_local_dir and varied:
        return folders[0].parent
    return Path("runs", "sweeps", digest([folder.name for folder in folders])[:8]).absolute()
