"""Train with the cpu profile's defaults on the real three-number Countdown rows, and test on 500 unseen ones."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks.common import Run, groups_with_signal, prepare_three_number_rows, print_table, run_script
from benchmarks.countdown_baselines import best_fixed_pattern

SIGNAL_AFTER = (40, 80, None)


def plot(runs: dict[int, Run], fixed_pattern: float, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for seed, run in runs.items():
        accuracy = pd.Series(run.accuracy()) * 100
        (line,) = axes.plot(accuracy, marker="o", label=f"seed {seed}: greedy, 500 unseen rows")
        sampled = pd.Series({each["step"]: 100 * each["reward/acc"] for each in run.metrics[1:]})
        smoothed = sampled.rolling(20, center=True).mean()
        axes.plot(smoothed, color=line.get_color(), alpha=0.35, label=f"seed {seed}: sampled, mean of 20 batches")
    axes.axhline(100 * fixed_pattern, color="gray", linestyle="--", label="best fixed pattern")
    axes.set(xlabel="iteration", ylabel="accuracy (%)", ylim=(0, 60))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=8, ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="in place of the defaults")
    parser.add_argument("--source", type=Path, help="Countdown rows (default: download)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="seeds run side by side; above 1, each gets one thread")
    parser.add_argument("--iterations", type=int, help="stop there, with the whole run's learning-rate schedule")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/learning"))
    args = parser.parse_intermixed_args()
    output = args.output.resolve()
    files, held_out = prepare_three_number_rows(args.source, output / "data")

    def train(seed: int) -> Run:
        threads = 1 if args.jobs > 1 else None
        overrides = [*files, *args.overrides, f"trainer.seed={seed}"]
        return run_script(
            "countdown/run_grpo.sh", overrides, output / f"seed{seed}", threads, until_step=args.iterations
        )

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = dict(zip(args.seeds, pool.map(train, args.seeds), strict=True))
    share, pattern = best_fixed_pattern(held_out)
    steps = [f"Step {step}" for step in runs[args.seeds[0]].accuracy()]
    rows = [
        [
            seed,
            *(f"{value:.1%}" for value in run.accuracy().values()),
            *(groups_with_signal(run.folder, count) for count in SIGNAL_AFTER),
            f"{run.seconds / 60:.1f}",
            f"{run.peak_gb:.1f}",
        ]
        for seed, run in runs.items()
    ]
    signal = [f"Groups with signal, to {count or 'the end'}" for count in SIGNAL_AFTER]
    print_table(["Seed", *steps, *signal, "Minutes", "Peak GB"], rows)
    print(f"Best fixed pattern: {pattern}, {share:.1%}")
    plot(runs, share, output / "learning.png")


if __name__ == "__main__":
    main()
