"""What the benchmarks share: running the trainer as a user would, and reading what it left."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from agent_r1.runs.folder import RunFolder
from agent_r1.runs.rollouts import rollouts_name
from recipes.countdown.data_preprocess import process_countdown
from recipes.countdown.puzzles import Puzzle

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Run:
    folder: Path
    seconds: float
    peak_gb: float
    metrics: list[dict[str, Any]]
    anonymous_gb: float
    """The peak without mapped files, whose pages the system drops when it needs room. Sampled ten times a second."""

    def accuracy(self) -> dict[int, float]:
        """Validation accuracy by step."""
        return {line["step"]: line[key] for line in self.metrics for key in line if key.startswith("val-core/")}


def run_script(
    script: str,
    overrides: Sequence[str],
    folder: Path,
    threads: int | None = None,
    minutes: float | None = None,
    until_step: int | None = None,
    resume: bool = False,
) -> Run:
    """Run examples/<script> on the cpu profile, from scratch unless `resume`. Its output goes to <folder>.log.

    After `minutes`, or once `until_step` is logged, it gets a SIGTERM, on which it saves and stops.
    """
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    command = ["bash", str(ROOT / "examples" / script), "profile=cpu", *overrides]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    log_path = folder.with_name(f"{folder.name}.log")
    started = time.monotonic()
    with log_path.open("w") as log:
        command.append(f"trainer.default_local_dir='{folder}'")
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        stopping, watched, anonymous = False, psutil.Process(process.pid), 0
        while not (ending := os.wait4(process.pid, os.WNOHANG))[0]:
            is_late = minutes and time.monotonic() - started > 60 * minutes
            if not stopping and (is_late or (until_step and len(RunFolder(folder).metrics()) > until_step)):
                stopping = True
                os.kill(process.pid, signal.SIGTERM)
            with suppress(psutil.Error):
                memory = watched.memory_info()
                anonymous = max(anonymous, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.1)
        _, status, usage = ending
    if os.waitstatus_to_exitcode(status) not in (0, 128 + signal.SIGTERM if stopping else 0):
        raise SystemExit(f"{script} failed:\n{log_path.read_text()[-2000:]}")
    return Run(folder, time.monotonic() - started, peak_gb(usage), RunFolder(folder).metrics(), anonymous / 1e9)


def groups_with_signal(folder: Path, iterations: int | None = None) -> str:
    """How many of the groups of a run, or of its first iterations, had signal."""
    useful = groups = 0
    for line in [line for line in RunFolder(folder).metrics() if "rollout/no_signal_groups" in line][:iterations]:
        count = pd.read_parquet(folder / rollouts_name("train", line["step"]), columns=["task_id"]).task_id.nunique()
        useful, groups = useful + round(count * (1 - line["rollout/no_signal_groups"])), groups + count
    return f"{useful} of {groups} ({useful / groups:.0%})" if groups else ""


def peak_gb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def prepare_three_number_rows(source: Path | None, folder: Path) -> tuple[list[str], list[Puzzle]]:
    """The overrides that train on the real three-number puzzles, and the 500 of them that are held out."""
    arguments = ["--numbers", "3", "--test_size", "500", "--local_save_dir", str(folder)]
    process_countdown.main(arguments + (["--source", str(source)] if source else []))
    files = [f"data.train_files='{folder / 'train.parquet'}'", f"data.val_files='{folder / 'test.parquet'}'"]
    return files, process_countdown.read_puzzles([folder / "test.parquet"], 3)
