"""The seven algorithms on stepwise Countdown, for equal iterations on three seeds, tested on 500 unseen real rows.

The same command continues where it was stopped.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.common import Run, prepare_three_number_rows, print_table, run_script
from benchmarks.countdown_baselines import random_legal_player

ALGORITHMS = ["ppo", "grpo", "steppo", "gigpo", "rloo", "reinforce", "gspo"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--source", type=Path, help="Countdown rows (default: download)")
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS, choices=ALGORITHMS)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; above 1, each gets one thread")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/algorithms"))
    args = parser.parse_intermixed_args()
    output, last = args.output.resolve(), args.iterations
    files, held_out = prepare_three_number_rows(args.source, output / "data")
    common = [*files, "recipe.mode=stepwise", *args.overrides]
    length = f"trainer={{total_training_steps:{last},test_freq:{last},val_before_train:false}}"
    threads = 1 if args.jobs > 1 else None

    def train(job: tuple[str, int]) -> Run:
        algorithm, seed = job
        overrides, folder = [*common, length, f"trainer.seed={seed}"], output / f"{algorithm}-{last}-seed{seed}"
        run = run_script(f"countdown/run_{algorithm}.sh", overrides, folder, threads, resume=True)
        print(f"{algorithm}, seed {seed}: {run.accuracy()[last]:.1%}, peak {run.peak_gb:.1f} GB", flush=True)
        return run

    jobs = [(algorithm, seed) for seed in args.seeds for algorithm in args.algorithms]
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = dict(zip(jobs, pool.map(train, jobs), strict=True))
    rows = []
    for algorithm in args.algorithms:
        own = [runs[algorithm, seed] for seed in args.seeds]
        scores = [run.accuracy()[last] for run in own]
        minutes = fmean(sum(line["timing_s/step"] for line in run.metrics[1:]) for run in own) / 60
        rows.append([algorithm, f"{fmean(scores):.1%}", ", ".join(f"{each:.1%}" for each in scores), f"{minutes:.1f}"])
    untrained = run_script("countdown/run_grpo.sh", [*common, "trainer.val_only=true"], output / "untrained")
    rows.append(["untrained model", f"{untrained.accuracy()[0]:.1%}", "", ""])
    rows.append(["random legal player", f"{random_legal_player(held_out):.1%}", "", ""])
    print_table(["", f"Held out, greedy, after {last} iterations", "By seed", "Minutes of training"], rows)


if __name__ == "__main__":
    main()
