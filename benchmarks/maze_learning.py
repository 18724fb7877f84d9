"""Greedy accuracy on mazes that were never trained on: before RL, after it, and after it with blank pictures."""

import argparse
import math
from pathlib import Path

from benchmarks.common import print_table, run_script
from benchmarks.recipes_learning import Scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/maze_learning"))
    args = parser.parse_intermixed_args()
    folder = args.output.resolve()
    run = run_script("maze/run_grpo.sh", args.overrides, folder / "grpo", resume=True)
    blank = [f"model.path='{folder / 'grpo'}'", "recipe.blank=true", "trainer.val_only=true"]
    run_script("maze/run_grpo.sh", [*args.overrides, *blank], folder / "blank")
    guessed = list(Scores.of(folder / "blank").correct.values())
    scores = {f"iteration {step}": each for step, each in run.accuracy().items()}
    scores["then with blank pictures"] = sum(guessed) / len(guessed)
    rows = [[name, f"{p:.0%}", f"{math.sqrt(p * (1 - p) / len(guessed)):.1%}"] for name, p in scores.items()]
    print_table([f"{len(guessed)} mazes", "Accuracy", "Standard error"], rows)
    minutes = sum(line.get("timing_s/step", 0) for line in run.metrics) / 60
    print(f"Training took {minutes:.1f} minutes, and at most {run.peak_gb:.1f} GB.")


if __name__ == "__main__":
    main()
