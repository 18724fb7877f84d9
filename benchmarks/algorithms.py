"""The seven algorithms on stepwise Countdown, each stopped after the same time and tested on 500 unseen real rows."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.common import prepare_three_number_rows, print_table, run_script
from benchmarks.countdown_baselines import random_legal_player

ALGORITHMS = ["ppo", "grpo", "steppo", "gigpo", "rloo", "reinforce", "gspo"]
UNTIL_STOPPED = ["trainer.total_training_steps=100000", "trainer.val_before_train=false", "trainer.test_freq=-1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="Countdown rows (default: download)")
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS, choices=ALGORITHMS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; above 1, each gets one thread")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/algorithms"))
    args = parser.parse_args()
    output = args.output.resolve()
    files, held_out = prepare_three_number_rows(args.source, output / "data")
    common = [*files, "recipe.mode=stepwise"]
    threads = 1 if args.jobs > 1 else None

    def accuracy(name: str, *model: str) -> str:
        run = run_script("countdown/run_grpo.sh", [*common, *model, "trainer.val_only=true"], output / name, threads)
        return f"{run.accuracy()[0]:.1%}"

    def measure(algorithm: str) -> list[object]:
        if algorithm == "untrained":
            return ["untrained model", 0, "", accuracy("untrained"), ""]
        script = f"countdown/run_{algorithm}.sh"
        run = run_script(script, [*common, *UNTIL_STOPPED], output / algorithm, threads, args.minutes)
        step = run.metrics[-1]["step"]
        model = f"actor_rollout_ref.model.path='{run.folder}/checkpoints/step_{step}/huggingface'"
        sampled = fmean(line["reward/acc"] for line in run.metrics[1:][-10:])
        row = [algorithm, step, f"{sampled:.1%}", accuracy(f"{algorithm}-test", model), f"{run.peak_gb:.1f}"]
        print(*row, flush=True)
        return row

    with ThreadPoolExecutor(args.jobs) as pool:
        rows = list(pool.map(measure, [*args.algorithms, "untrained"]))
    rows.append(["random legal player", "", "", f"{random_legal_player(held_out):.1%}", ""])
    print_table(["", "Iterations", "Sampled, last 10 batches", "Held out, greedy", "Peak GB"], rows)


if __name__ == "__main__":
    main()
