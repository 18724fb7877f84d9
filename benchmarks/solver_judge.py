"""Solver-judge on the real three-number puzzles: both roles before and after, beside a judge who picks at random."""

import argparse
from pathlib import Path

from benchmarks.common import prepare_three_number_rows, print_table, run_script

# Averaged over its picks, a random judge scores what the solvers do.
COLUMNS = {"Solvers, and a random judge": "solver_acc", "Judge": "judge_acc", "A perfect judge": "best_solver_acc"}
COLUMNS["Judge, where exactly one answer is right"] = "judge_acc_one_right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="Countdown rows (default: download)")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/solver_judge"))
    args = parser.parse_args()
    files, _ = prepare_three_number_rows(args.source, args.output.resolve() / "data")
    run = run_script("countdown/run_solver_judge.sh", files, args.output.resolve() / "run")
    rows = [
        [step, *(f"{run.metrics[step][f'val-aux/countdown/{name}/mean@1']:.1%}" for name in COLUMNS.values())]
        for step in run.accuracy()
    ]
    print_table(["Iteration", *COLUMNS], rows)
    print(f"{run.seconds / 60:.1f} minutes, peak {run.peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
