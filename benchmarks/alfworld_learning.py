"""ALFWorld from the warm start on: train each row of the table, and play the unseen games once per row.

Each row has the recipe's defaults, and further imitation gets as long as GiGPO took. Run the same command again
to resume. Nothing that is finished is repeated.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pandas as pd

from agent_r1 import load_config
from agent_r1.config.load import quoted
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.report import wilson
from benchmarks.common import ROOT, groups_with_signal, peak_gb, print_table

UNTRAINED, WARM_START, MORE_IMITATION = "untrained", "sft", "more-sft"
OTHER_WARM_START = "sft-seed1"
ROWS: dict[str, tuple[str, int, *tuple[str, ...]]] = {
    WARM_START: ("sft", 0),
    OTHER_WARM_START: ("sft", 1),
    "gigpo": ("gigpo", 0),
    "gigpo-seed1": ("gigpo", 1),
    "gigpo-signal": ("gigpo", 0, "data.task_order=signal"),
    MORE_IMITATION: ("sft", 1),
    "grpo": ("grpo", 0),
    "steppo": ("steppo", 0),
}
"""Each row's algorithm, seed and further settings."""
STEP_LIMITS = (50, 20)
UNTRAINED_GAMES = 32
"""Its replies ramble and its games run to the last step, so each takes several times as long as a trained model's."""


@dataclass(frozen=True)
class Table:
    output: Path
    data_dir: Path
    split: str
    overrides: list[str]
    rl_iterations: int | None

    def row(self, name: str) -> list[object]:
        if name == UNTRAINED:
            return self.untrained_row()
        self.train(name)
        seconds = self.iteration_seconds(name)
        played = self.play(f"{name}-{len(seconds)}", str(self.output / name), "data.val_max_samples=-1")
        training, playing = self.costs(name), self.costs(played.name)
        trained = [len(seconds), groups_with_signal(self.output / name), f"{sum(seconds) / 60:.0f}", *training[1:]]
        return [name, *trained, *successes(played), *playing[:2]]

    def untrained_row(self) -> list[object]:
        """In the model's own chat template, as it has not yet learned the compact one."""
        played = self.play(
            UNTRAINED,
            *("alfworld", "profile=cpu", f"recipe.data_dir={quoted(str(self.data_dir))}", "trainer.warm_start=false"),
            *("actor_rollout_ref.model.custom_chat_template=null", "data.max_prompt_length=4096"),
            f"data.val_max_samples={UNTRAINED_GAMES}",
        )
        label = f"{UNTRAINED}, {UNTRAINED_GAMES} games"
        return [label, 0, "", "", "", "", *successes(played), *self.costs(played.name)[:2]]

    def train(self, name: str) -> None:
        if name in (WARM_START, OTHER_WARM_START):
            return self._train(name)
        self.train(WARM_START)
        start = f"actor_rollout_ref.model.path={quoted(str(self.output / WARM_START))}"
        if name != MORE_IMITATION:
            length = [f"trainer.total_training_steps={self.rl_iterations}"] if self.rl_iterations else []
            return self._train(name, start, *length)
        self.train("gigpo")
        count = max(1, round(sum(self.iteration_seconds("gigpo")) / fmean(self.iteration_seconds(WARM_START))))
        return self._train(name, start, f"trainer.total_training_steps={count}")

    def _train(self, name: str, *settings: str) -> None:
        algorithm, seed, *own = ROWS[name]
        overrides = [
            *("recipe=alfworld", "profile=cpu", f"algorithm={algorithm}", f"trainer.seed={seed}"),
            *(f"recipe.data_dir={quoted(str(self.data_dir))}", "trainer={val_before_train:false,test_freq:-1}"),
            *(f"trainer.default_local_dir={quoted(str(self.output / name))}", *self.overrides, *own, *settings),
        ]
        steps = load_config(overrides).trainer.total_training_steps
        if not steps or self._saved_step(name) < steps:
            self._run(name, "train", *overrides)

    def play(self, name: str, player: str, *settings: str) -> Path:
        folder = self.output / f"{name}-{self.split}"
        if not (folder / "report.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            self._costs(folder.name).unlink(missing_ok=True)
            self._run(
                folder.name,
                *("eval", player, "--output", str(folder), *settings),
                f"data.val_files={quoted(str(self.data_dir / f'{self.split}.parquet'))}",
                f"actor_rollout_ref.rollout.agent.max_steps={max(STEP_LIMITS)}",
                "actor_rollout_ref.model.dtype=float32",
            )
        return folder

    def iteration_seconds(self, name: str) -> list[float]:
        """Of the iterations that a checkpoint holds."""
        saved = self._saved_step(name)
        return [line["timing_s/step"] for line in RunFolder(self.output / name).metrics() if 0 < line["step"] <= saved]

    def _saved_step(self, name: str) -> int:
        return max(RunFolder(self.output / name).checkpoint_steps(), default=0)

    def costs(self, name: str) -> list[str]:
        """Minutes on the clock, and the minutes of the CPU and the peak memory of the trainer's process."""
        costs = pd.read_json(self._costs(name), lines=True)
        return [f"{each:.1f}" for each in (costs.seconds.sum() / 60, costs.cpu_seconds.sum() / 60, costs.gb.max())]

    def _costs(self, name: str) -> Path:
        return self.output / f"{name}.costs.jsonl"

    def _run(self, name: str, *arguments: str) -> None:
        log_path = self.output / f"{name}.log"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
        started = time.monotonic()
        with log_path.open("a") as log:
            command = [sys.executable, "-P", "-m", "agent_r1.cli", *arguments]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
            _, status, usage = os.wait4(process.pid, 0)
        with self._costs(name).open("a") as costs:
            spent = {"seconds": time.monotonic() - started, "cpu_seconds": sum(usage[:2]), "gb": peak_gb(usage)}
            print(json.dumps(spent), file=costs)
        if status:
            raise SystemExit(f"{name} failed:\n{log_path.read_text()[-2000:]}")


def successes(evaluation: Path) -> list[str]:
    """Play is greedy, so a game that was won by a step would have been won under that limit too."""
    games = json.loads((evaluation / "report.json").read_text())["episodes"]
    steps = pd.read_parquet(evaluation / "rollouts/val_000000.parquet", columns=["episode_id", "is_correct"])
    lengths = steps[steps.is_correct].groupby("episode_id").size()
    cells = []
    for limit in STEP_LIMITS:
        won = int((lengths <= limit).sum())
        cells.append("{:.1%} ({:.1%} to {:.1%})".format(won / games, *wilson(won / games, games)))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every training run")
    parser.add_argument("--data-dir", type=Path, default=Path("data/alfworld"), help="where the games were pulled")
    parser.add_argument("--rows", nargs="+", choices=[UNTRAINED, *ROWS], default=[UNTRAINED, *ROWS])
    parser.add_argument("--rl-iterations", type=int, help="in place of the recipe's, for the rows of RL")
    parser.add_argument("--split", choices=["valid_seen", "valid_unseen"], default="valid_unseen")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/alfworld"))
    args = parser.parse_intermixed_args()
    args.output.mkdir(parents=True, exist_ok=True)
    table = Table(args.output.resolve(), args.data_dir.resolve(), args.split, args.overrides, args.rl_iterations)
    header = ["Row", "Iterations", "Groups with signal", "Training, min", "CPU min", "Peak GB"]
    header += [f"Within {limit} steps" for limit in STEP_LIMITS]
    rows = []
    for name in args.rows:
        rows.append(table.row(name))
        print_table([*header, "Playing, min", "CPU min"], rows)
        print()


if __name__ == "__main__":
    main()
