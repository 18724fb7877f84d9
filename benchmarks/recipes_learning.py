"""A recipe's validation scores on the cpu profile: untrained, after the warm start, and after RL from there.

The same command continues where it was stopped. For other settings, give another --output.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import pyarrow.parquet as pq

from agent_r1.config.load import quoted
from agent_r1.files import write_text
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.report import Report
from agent_r1.trajectory import Episode, Task
from benchmarks.common import print_table, run_script

RECIPES = {
    "webshop": [],
    "gsm8k": ["recipe.mode=tool"],
    "hotpotqa": [],
    "paper_search": [],
    "countdown": [],
    "mbpp": [],
}
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL = "actor_rollout_ref.model"
NO_VALIDATION = ["trainer.val_before_train=false", "trainer.test_freq=-1"]
FIRST_ITERATIONS = 3
FORMAT_VERSION = 1
HEADER = [
    "",
    "Tasks",
    "Success (95% interval)",
    "Mean reward",
    "Reward gained",
    "Groups with signal",
    "Minutes",
    "Peak GB",
]


@dataclass(frozen=True)
class Scores:
    correct: dict[str, bool]
    rewards: dict[str, float]

    @classmethod
    def of(cls, folder: Path) -> "Scores":
        columns = ["task_id", "reward", "is_correct"]
        steps = pq.read_table(folder / "rollouts/val_000000.parquet", columns=columns).to_pylist()
        rewards: dict[str, float] = defaultdict(float)
        for step in steps:
            rewards[step["task_id"]] += step["reward"]
        return cls({step["task_id"]: step["is_correct"] for step in steps}, dict(rewards))

    def cells(self, before: "Scores | None") -> list[object]:
        """The gain is over the same tasks, which takes their differing difficulty out of its error."""
        report = Report.of([Episode(task=Task(task, []), is_correct=won) for task, won in self.correct.items()])
        assert report.accuracy is not None and report.interval
        success = "{:.1%} ({:.1%} to {:.1%})".format(report.accuracy, *report.interval)
        earlier = before.rewards if before else {}
        gains = [reward - earlier[task] for task, reward in self.rewards.items() if task in earlier]
        return [len(self.correct), success, _mean_and_error(list(self.rewards.values())), _mean_and_error(gains)]


def _mean_and_error(values: Sequence[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values) / math.sqrt(len(values)):.3f}" if len(values) > 1 else ""


@dataclass(frozen=True)
class Stages:
    recipe: str
    shared: list[str]
    output: Path

    def run(self, name: str, *overrides: str) -> float:
        """The peak memory in GB. A stage that has finished is not run again."""
        note, settings = self.output / f"{name}.json", [*self.shared, *overrides]
        if not note.exists():
            run = run_script(f"{self.recipe}/run_sft.sh", settings, self.output / name, resume=True)
            write_text(note, json.dumps({"format_version": FORMAT_VERSION, "settings": settings, "gb": run.peak_gb}))
        stored = json.loads(note.read_text())
        if (stored["format_version"], stored["settings"]) != (FORMAT_VERSION, settings):
            raise SystemExit(f"{note} is from other settings. Give another --output.")
        return float(stored["gb"])

    def start(self, name: str) -> str:
        return f"{MODEL}.path={quoted(str(self.output / name))}"

    def train(self, name: str, *overrides: str) -> list[str]:
        peak = self.run(name, *NO_VALIDATION, *overrides)
        seconds = sum(line.get("timing_s/step", 0) for line in RunFolder(self.output / name).metrics())
        return [f"{seconds / 60:.1f}", f"{peak:.1f}"]

    def test(self, name: str, *overrides: str) -> Scores:
        self.run(f"{name}-test", "algorithm=grpo", "trainer.val_only=true", "trainer.warm_start=false", *overrides)
        return Scores.of(self.output / f"{name}-test")

    def signal(self, name: str, iterations: int | None = None) -> str:
        lines = RunFolder(self.output / name).metrics()[1:][:iterations]
        return f"{1 - fmean(line['rollout/no_signal_groups'] for line in lines):.0%}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("overrides", nargs="*", help="for every stage, such as recipe.data_dir=FOLDER")
    parser.add_argument("--algorithm", default="grpo")
    parser.add_argument("--teacher", nargs="?", const=TEACHER, help=f"add a row for distillation (from {TEACHER})")
    parser.add_argument("--untrained", type=int, metavar="N", help="play only N tasks untrained, whose replies ramble")
    parser.add_argument("--output", type=Path, help="default: runs/benchmarks/recipes_learning/RECIPE")
    args = parser.parse_intermixed_args(argv)
    output = (args.output or Path("runs/benchmarks/recipes_learning", args.recipe)).resolve()
    stages = Stages(args.recipe, [*RECIPES[args.recipe], *args.overrides], output)

    # In its own chat template, as it has not yet learned the compact one.
    fewer = [f"data.val_max_samples={args.untrained}"] if args.untrained else []
    untrained = stages.test("untrained", f"{MODEL}.custom_chat_template=null", *fewer)
    warm_cost = stages.train("warm")
    warm = stages.test("warm", stages.start("warm"))
    further = {args.algorithm: [f"algorithm={args.algorithm}"]}
    if args.teacher:
        further["distill"] = ["algorithm=distill", f"teacher.model.path={quoted(args.teacher)}"]
    rows = []
    for name, overrides in further.items():
        cost = stages.train(name, stages.start("warm"), *overrides)
        signal = "" if name == "distill" else stages.signal(name)
        rows.append([f"then {name}", *stages.test(name, stages.start(name)).cells(warm), signal, *cost])
    warm_row = ["warm start", *warm.cells(untrained), stages.signal(args.algorithm, FIRST_ITERATIONS), *warm_cost]
    print_table(HEADER, [["untrained", *untrained.cells(None), "", "", ""], warm_row, *rows])
    print(
        "± is one standard error. A gain is over the row that the stage starts from. The warm start's signal is that "
        f"of the first {FIRST_ITERATIONS} RL iterations. Minutes are those of training, and memory is the trainer's."
    )


if __name__ == "__main__":
    main()
