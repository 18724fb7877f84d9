"""Countdown's default run through verl and vLLM, and then on the local back end, for as many iterations."""

import argparse
from pathlib import Path
from statistics import fmean, median

from benchmarks.common import Run, prepare_three_number_rows, print_table, run_script

ON_VLLM = ["backend=verl", "actor_rollout_ref.rollout.name=vllm"]
EVERY = 40
RECENT = 10


def curve(run: Run, step: int) -> list[str]:
    recent = [line["reward/acc"] for line in run.metrics[max(1, step - RECENT + 1) : step + 1]]
    return [f"{run.accuracy()[step]:.1%}", f"{fmean(recent):.1%}" if recent else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a local copy of the Countdown rows (default: download)")
    parser.add_argument("--iterations", type=int, default=80)
    parser.add_argument("--threads", type=int, help="for each process (default: all cores)")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/vllm_learning"))
    parser.add_argument("overrides", nargs="*", help="for both sides, such as data.train_batch_size=6")
    args = parser.parse_args()
    output = args.output.resolve()
    common = [
        *prepare_three_number_rows(args.source, output / "data")[0],
        f"trainer.test_freq={EVERY}",
        *args.overrides,
    ]
    # Stopped from outside, since a shorter run would have another learning-rate schedule.
    verl, local = (
        run_script("countdown/run_grpo.sh", [*common, *own], output / name, args.threads, until_step=args.iterations)
        for name, own in (("verl", ON_VLLM), ("local", []))
    )
    header = [f"{name}: {kind}" for name in ("verl and vLLM", "local") for kind in ("held out", "while training")]
    print_table(["Iteration", *header], [[step, *curve(verl, step), *curve(local, step)] for step in verl.accuracy()])
    for name, run in (("verl and vLLM", verl), ("local", local)):
        print(f"{name}: {median(line['timing_s/step'] for line in run.metrics[1:]):.1f} s per iteration")
    print(f"Largest gap in log-prob: {max(line['rollout/logprob_gap_max'] for line in verl.metrics[1:]):.1e}")


if __name__ == "__main__":
    main()
