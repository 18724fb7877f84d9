"""A recipe's validation scores on the cpu profile: untrained, after the warm start, and after RL from there.

The same command continues where it was stopped. For other settings, give another --output.
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from agent_r1 import compare
from agent_r1.config.load import quoted
from agent_r1.files import write_text
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.results import read_scores
from benchmarks.common import groups_with_signal, print_table, run_script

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
    "Against its start",
    "Groups with signal",
    "Minutes",
    "Peak GB",
]


def cells(tested: Path, before: Path | None = None) -> list[object]:
    """What `compare` says of a test, and the mean of its rewards."""
    row = compare(*filter(None, [before]), tested).rows[-1]
    rewards = [fmean(each.rewards or [0]) for own in read_scores(tested, 0).values() for each in own.tasks.values()]
    success = "{:.1%} ({:.1%} to {:.1%})".format(row.values[0], *row.interval) if row.interval else ""
    reward = f"{fmean(rewards):.3f} ± {stdev(rewards) / math.sqrt(len(rewards)):.3f}" if len(rewards) > 1 else ""
    return [row.count, success, reward, row.difference or ""]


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

    def test(self, name: str, *overrides: str) -> Path:
        self.run(f"{name}-test", "algorithm=grpo", "trainer.val_only=true", "trainer.warm_start=false", *overrides)
        return self.output / f"{name}-test"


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
        signal = "" if name == "distill" else groups_with_signal(output / name)
        rows.append([f"then {name}", *cells(stages.test(name, stages.start(name)), warm), signal, *cost])
    first_signal = groups_with_signal(output / args.algorithm, FIRST_ITERATIONS)
    warm_row = ["warm start", *cells(warm, untrained), first_signal, *warm_cost]
    print_table(HEADER, [["untrained", *cells(untrained), "", "", ""], warm_row, *rows])
    print(
        "± is one standard error. The warm start's signal is that "
        f"of the first {FIRST_ITERATIONS} RL iterations. Minutes are those of training, and memory is the trainer's."
    )


if __name__ == "__main__":
    main()
