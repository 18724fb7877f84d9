"""How much faster the default Countdown iteration is on all cores than on one, beside a plain matrix product."""

import argparse
import os
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import print_table, run_script
from benchmarks.speed import matmul_flops

PHASES = {"Sampling": "timing_s/gen", "Update": "timing_s/update", "Iteration": "timing_s/step"}


def seconds_on(cores: list[int], iterations: int, folder: Path) -> list[float]:
    """The seconds of each phase, and those of 100 GFLOP in a matrix product."""
    os.sched_setaffinity(0, cores)
    short = f"trainer={{total_training_steps:{iterations + 1},val_before_train:false,test_freq:-1,save_freq:-1}}"
    run = run_script("countdown/run_grpo.sh", [short], folder / str(len(cores)), len(cores))
    torch.set_num_threads(len(cores))
    phases = [median(line[key] for line in run.metrics[-iterations:]) for key in PHASES.values()]
    return [*phases, 1e11 / matmul_flops("cpu", "float32")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/cores"))
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    one, many = (seconds_on(some, args.iterations, args.output.resolve()) for some in (cores[:1], cores))
    rows = zip([*PHASES, "A matrix product"], one, many, strict=True)
    print_table(
        ["Seconds", "One core", f"{len(cores)} cores", "Speed-up"],
        [[name, f"{slow:.2f}", f"{fast:.2f}", f"{slow / fast:.2f}"] for name, slow, fast in rows],
    )


if __name__ == "__main__":
    main()
