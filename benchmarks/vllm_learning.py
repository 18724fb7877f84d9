"""Countdown's default run through verl and vLLM for a fixed time, beside as many iterations of the local back end."""

import argparse
from pathlib import Path
from statistics import fmean, median

from benchmarks.common import Run, prepare_three_number_rows, print_table, run_script

ON_VLLM = ["backend=verl", "actor_rollout_ref.rollout.name=vllm"]
EVERY = 10


def curve(run: Run, step: int) -> list[str]:
    recent = [line["reward/acc"] for line in run.metrics[max(1, step - EVERY + 1) : step + 1]]
    return [f"{run.accuracy()[step]:.1%}", f"{fmean(recent):.1%}" if recent else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a local copy of the Countdown rows (default: download)")
    parser.add_argument("--minutes", type=float, default=45)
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
    verl = run_script("countdown/run_grpo.sh", [*common, *ON_VLLM], output / "verl", args.threads, args.minutes)
    # Stopped from outside too, since a shorter run would have another learning-rate schedule.
    reached = verl.metrics[-1]["step"]
    local = run_script("countdown/run_grpo.sh", common, output / "local", args.threads, until_step=reached)
    header = [f"{name}: {kind}" for name in ("verl and vLLM", "local") for kind in ("held out", "while training")]
    print_table(["Iteration", *header], [[step, *curve(verl, step), *curve(local, step)] for step in verl.accuracy()])
    for name, run in (("verl and vLLM", verl), ("local", local)):
        print(f"{name}: {median(line['timing_s/step'] for line in run.metrics[1:]):.1f} s per iteration")
    print(f"{reached} iterations; largest gap {max(line['rollout/logprob_gap_max'] for line in verl.metrics[1:]):.1e}")


if __name__ == "__main__":
    main()
