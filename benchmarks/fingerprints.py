"""What the manifest's fingerprints add to the start of a run: with very many tasks, and with a large model."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import print_table

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Started(Exception):
    pass


def time_start(overrides: list[str]) -> None:
    """Prints the seconds until the first iteration could begin, and the processor's seconds in fingerprints."""
    begun, spent = time.perf_counter(), [0.0]
    from agent_r1 import load_config, train
    from agent_r1.data import tasks
    from agent_r1.trainer import inputs, launch

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            started = time.thread_time()
            try:
                return function(*arguments, **named)
            finally:
                spent[0] += time.thread_time() - started

        return call

    def stop(*arguments: Any) -> None:
        raise Started(time.perf_counter() - begun)

    places = [
        (tasks, "rows_digest"),
        (launch, "weight_fingerprints"),
        (inputs.Inputs, "manifest"),
        (inputs.Inputs, "user_code"),
    ]
    for owner, name in places:
        setattr(owner, name, timed(getattr(owner, name)))
    setattr(launch.Trainer, "fit", stop)  # noqa: B010
    try:
        train(load_config(overrides))
    except Started as started:
        print(json.dumps([started.args[0], spent[0]]))


def measure(name: str, overrides: list[str], folder: Path, repeats: int) -> list[str]:
    starts = []
    for _ in range(repeats + 1):
        shutil.rmtree(folder, ignore_errors=True)
        settings = ["profile=cpu", "recipe=gsm8k", f"trainer.default_local_dir='{folder}'", *overrides]
        command = [sys.executable, "-m", "benchmarks.fingerprints", "--time", *settings]
        starts.append(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))
    # The first may have downloaded the model.
    whole, spent = (median(values) for values in zip(*starts[1:], strict=True))
    return [name, f"{whole:.1f} s", f"{spent:.2f} s", f"{spent / (whole - spent):.1%}"]


def write_problems(path: Path, count: int) -> str:
    question = (
        "A farmer has {} hens, and each lays {} eggs a week. She sells all but 7 at the market. How many are sold?"
    )
    rows = ({"question": question.format(n, n % 7 + 2), "answer": str(n * (n % 7 + 2) - 7)} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train_files='{path}'"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/fingerprints"))
    parser.add_argument("--time", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time:
        return time_start(args.time)
    (output := args.output.resolve()).mkdir(parents=True, exist_ok=True)
    many, few = write_problems(output / "many.jsonl", args.tasks), write_problems(output / "few.jsonl", 1000)
    cases = {
        f"{args.tasks:,} tasks": [many, f"model.path={SMALL}"],
        "SmolLM2-1.7B (3.4 GB) with LoRA": [few, f"model.path={LARGE}", "model.lora_rank=8"],
    }
    rows = [measure(name, overrides, output / "run", args.repeats) for name, overrides in cases.items()]
    return print_table(["Run", "Start", "In fingerprints", "Added"], rows)


if __name__ == "__main__":
    main()
