"""Greedy accuracy on mazes that were never trained on: before RL, after it, and after it with blank pictures."""

import argparse
from pathlib import Path

from agent_r1 import compare
from benchmarks.common import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/maze_learning"))
    args = parser.parse_intermixed_args()
    folder = args.output.resolve()
    run = run_script("maze/run_grpo.sh", args.overrides, folder / "grpo", resume=True)
    blank = [f"model.path='{folder / 'grpo'}'", "recipe.blank=true", "trainer.val_only=true"]
    run_script("maze/run_grpo.sh", [*args.overrides, *blank], folder / "blank")
    print(compare(*(f"{run.folder}@{step}" for step in run.accuracy()), folder / "blank").table("markdown"))
    minutes = sum(line.get("timing_s/step", 0) for line in run.metrics) / 60
    print(f"Training took {minutes:.1f} minutes, and at most {run.peak_gb:.1f} GB.")


if __name__ == "__main__":
    main()
