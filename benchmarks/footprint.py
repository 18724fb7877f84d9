"""Time and peak memory of one example script, such as: footprint.py gsm8k/run_steppo.sh trainer.seed=1"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.common import print_table, run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="a path under examples/")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/footprint"))
    args = parser.parse_args()
    run = run_script(args.script, args.overrides, args.output.resolve() / Path(args.script).with_suffix(""))
    iterations = run.metrics[1:]
    row = [
        len(iterations),
        f"{fmean(line['timing_s/step'] for line in iterations):.1f}",
        f"{run.seconds / 60:.1f}",
        f"{run.peak_gb:.2f}",
        f"{fmean(line['reward/mean'] for line in iterations):.3f}",
        ", ".join(f"{value:.1%} at step {step}" for step, value in run.accuracy().items()),
    ]
    print_table(["Iterations", "Seconds each", "Minutes in all", "Peak GB", "Mean reward", "Validation"], [row])


if __name__ == "__main__":
    main()
