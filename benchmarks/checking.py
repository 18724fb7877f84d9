"""What `agent-r1 check` takes and predicts on a recipe's cpu profile, beside what the run then takes."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import print_table, run_script


def check(recipe: str, algorithm: str, overrides: list[str]) -> tuple[float, float, float]:
    """The minutes that the check took, and the minutes and GB that it predicts."""
    command = [sys.executable, "-m", "agent_r1.cli", "check", f"recipe={recipe}", f"algorithm={algorithm}"]
    started = time.monotonic()
    done = subprocess.run([*command, "profile=cpu", *overrides], capture_output=True, text=True)
    print(done.stdout, done.stderr, flush=True)
    if not (found := re.search(r"Time: about ([\d.]+) .*Peak memory: about ([\d.]+)", done.stdout, re.DOTALL)):
        raise SystemExit("The check made no prediction.")
    return (time.monotonic() - started) / 60, float(found[1]), float(found[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--algorithm", default="grpo")
    parser.add_argument("--no-run", action="store_true", help="only check")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/checking"))
    args = parser.parse_intermixed_args()
    figures = list(check(args.recipe, args.algorithm, args.overrides))
    if not args.no_run:
        run = run_script(f"{args.recipe}/run_{args.algorithm}.sh", args.overrides, args.output.resolve() / args.recipe)
        figures += [run.seconds / 60, run.peak_gb]
    header = ["The check, minutes", "Predicted minutes", "Predicted GB", "The run, minutes", "The run, GB"]
    print_table(header[: len(figures)], [[f"{each:.1f}" for each in figures]])


if __name__ == "__main__":
    main()
