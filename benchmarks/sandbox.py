"""What a call in the sandbox costs, what many episodes leave behind, and how MBPP's own solutions score."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from agent_r1 import AgentR1Error, Sandbox, run_tests
from agent_r1.data.tables import read_rows
from agent_r1.processes.concurrency import in_thread
from benchmarks.common import print_table
from recipes.mbpp.data_preprocess.rows import RAW_COLUMNS, expects_one_value, prepare_row
from recipes.mbpp.reward_fn import compute_score

CODE = "print(1)"
LINGERING = "setsid sleep 100 & echo data > file"


def costs(repeats: int) -> None:
    def first_call() -> None:
        with Sandbox() as sandbox:
            assert sandbox.python(CODE).stdout == "1\n"

    with Sandbox() as running:
        ways: dict[str, Callable[[], object]] = {
            "the bare interpreter": lambda: subprocess.run([sys.executable, "-c", CODE], capture_output=True),
            "a call": lambda: running.python(CODE),
            "an episode's first call, with its sandbox's start and end": first_call,
            "run_tests with three asserts": lambda: run_tests("f = abs", ["assert f(-1) == 1"] * 3),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(repeats):
            for name, way in ways.items():
                started = time.perf_counter()
                way()
                times[name].append(1000 * (time.perf_counter() - started))
    bare = median(times["the bare interpreter"])
    rows = [[name, f"{median(own):.0f}", f"{median(own) - bare:.0f}"] for name, own in times.items()]
    print_table(["", "Milliseconds", "More than bare"], rows)


def episode(number: int) -> None:
    """One in ten each is closed during a call, killed from outside, dropped unclosed, or stopped at a limit."""
    sandbox = Sandbox({"task.txt": str(number)}, seconds=0.1 if number % 10 == 3 else 10)
    assert sandbox.shell(f"{LINGERING}; cat task.txt").stdout == str(number) or number % 10 == 3
    if number % 10 in (0, 1, 3):
        running = in_thread(lambda: sandbox.shell("sleep 100"))
        time.sleep(0.02)
        if number % 10 == 0:
            sandbox.close()
        elif number % 10 == 1 and sandbox._child:
            os.kill(sandbox._child.pid, signal.SIGKILL)
        with suppress(AgentR1Error):
            assert running.result().limit == "time"
    if number % 10 != 2:
        sandbox.close()


def leftovers(episodes: int) -> None:
    def counts() -> list[int]:
        processes = [each for each in psutil.process_iter(["name"]) if each.info["name"] in ("bwrap", "sleep")]
        own = psutil.Process()
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        return [len(processes), len(own.children(recursive=True)), len(mounts), len(os.listdir(folder)), own.num_fds()]

    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder
        episode(9)
        before = counts()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(episode, range(episodes)))
        time.sleep(1)
        header = ["", "bwrap and sleep", "Descendants", "Mounts", "Temporary files", "Open files"]
        print_table(header, [["before", *before], [f"after {episodes} episodes", *counts()]])
        tempfile.tempdir = None


def references(source: Path) -> None:
    rows = [prepare_row(row, {"mode": "single"}) for _, row in read_rows(source, RAW_COLUMNS)]
    failed, constant = [], []
    for row in rows:
        truth = row["reward_model"]["ground_truth"]
        if not compute_score("mbpp", f"```python\n{row['code']}\n```", truth)["score"]:
            failed.append(row["task_id"])
            print(row["task_id"], run_tests(row["code"], **json.loads(truth)).failures)
        if expects_one_value(row):
            constant.append(row["task_id"])
    print(f"{len(rows) - len(failed)} of {len(rows)} published solutions earn full reward. Not: {failed}")
    print(f"All tests of {len(constant)} problems expect one value: {constant}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--mbpp", type=Path, help="only score the solutions in this copy of mbpp.jsonl")
    args = parser.parse_args()
    if args.mbpp:
        return references(args.mbpp)
    costs(50)
    return leftovers(args.episodes)


if __name__ == "__main__":
    main()
