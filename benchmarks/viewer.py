"""How long the viewer takes to open a run of 100,000 steps, in headless Chromium. It needs playwright and chromium."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from playwright.sync_api import Browser, sync_playwright

from agent_r1 import Episode, Step, Task, Trajectory
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.runs.folder import FORMAT_VERSION
from agent_r1.runs.rollouts import ROWS_PER_GROUP, write_rollouts
from benchmarks.common import ROOT, print_table

STEPS = 100_000
TASKS, ROLLOUTS, TURNS = 5, 8, 5
PROMPT_TOKENS, REPLY_TOKENS = 300, 60
METRICS = ["reward/mean", "reward/acc", "actor/entropy", "actor/kl_loss", "response_length/mean"]
METRICS += ["timing_s/step", "timing_s/gen", "timing_s/update", *(f"episode/other_{n}" for n in range(20))]
LINKS_PER_FILE = 1000
REPEATS = 3
PAGES = {
    "Curves": ("", "g.series"),
    "Episodes": ("view=episodes", ".card .token"),
    "All iterations, by reward": ("view=episodes&iteration=all&order=highest", ".card .token"),
}
OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@contextmanager
def chromium() -> Iterator[Browser]:
    if not (program := shutil.which("chromium")):
        raise SystemExit("There is no chromium on PATH. Install it, as with `apt-get install chromium`.")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=OFFLINE.split()) as browser:
        yield browser


@contextmanager
def viewing(*runs: Path) -> Iterator[tuple[str, int]]:
    """The address and the process id of `agent-r1 view`."""
    command = [sys.executable, "-m", "agent_r1.cli", "view", *map(str, runs), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1], server.pid
        finally:
            server.terminate()


def sample_steps(chat: ChatFormat, path: Path) -> pa.Table:
    """A batch of episodes whose prompts grow turn by turn, cut from this repository's docs."""
    rng = random.Random(0)
    text = chat.encode("".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))

    def passage(length: int) -> list[int]:
        return text[(start := rng.randrange(len(text) - length)) : start + length]

    episodes = []
    for task in (Task(f"task:{number}", []) for number in range(TASKS)):
        opening = passage(PROMPT_TOKENS)
        for attempt in range(ROLLOUTS):
            prompt, steps = opening, []
            for _ in range(TURNS):
                reply = passage(REPLY_TOKENS)
                logprobs = [-rng.expovariate(2) for _ in reply]
                steps.append(Step(prompt_ids=prompt, response_ids=reply, logprobs=logprobs, reward=rng.random()))
                prompt = prompt + reply + passage(REPLY_TOKENS)
            episodes.append(Episode(id=f"{task.id}:{attempt}", task=task, trajectories=[Trajectory(steps=steps)]))
    write_rollouts(path, episodes, chat)
    return pq.read_table(path)


def write_run(folder: Path, batch: pa.Table, iterations: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "rollouts").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION}))
    rng, size = random.Random(0), STEPS // iterations
    copies = (
        batch.set_column(0, "task_id", pc.utf8_replace_slice(batch["task_id"], 0, 0, f"{copy}-"))
        for copy in range(-(-size // len(batch)))
    )
    table = pa.concat_tables(copies).slice(0, size)
    with (folder / "metrics.jsonl").open("w") as metrics:
        for step in range(1, iterations + 1):
            print(json.dumps({"step": step} | {name: rng.random() for name in METRICS}), file=metrics)
            path = folder / "rollouts" / f"train_{step:06d}.parquet"
            if step % LINKS_PER_FILE == 1:
                pq.write_table(table, original := path, ROWS_PER_GROUP, compression="zstd")
            else:
                os.link(original, path)


def open_page(browser: Browser, folder: Path, state: str, drawn: str) -> tuple[float, float, float]:
    """Seconds for a new server to listen, seconds until a new tab has drawn, and the server's peak MB."""
    with browser.new_page() as page:
        started = time.perf_counter()
        with viewing(folder) as (url, pid):
            listening = time.perf_counter()
            page.goto(f"{url}/#{state}")
            page.wait_for_function("drawn => document.querySelector(drawn)", arg=drawn, timeout=0)
            page.evaluate("new Promise(requestAnimationFrame)")
            seconds = time.perf_counter() - listening
            peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return listening - started, seconds, int(peak) / 1e3


def measure(browser: Browser, folder: Path, iterations: int) -> list[Any]:
    # A list across 100,000 files reads each of them, which is too slow to repeat.
    pages = list(PAGES.values())[: 2 if iterations == STEPS else None]
    trials = [[open_page(browser, folder, *page) for _ in range(REPEATS)] for page in pages]
    starts, _, peaks = zip(*(trial for page in trials for trial in page), strict=True)
    seconds = [f"{median(trial[1] for trial in page):.2f}" for page in trials] + ["-"] * (len(PAGES) - len(pages))
    return [f"{iterations:,} x {STEPS // iterations:,}", f"{median(starts):.2f}", *seconds, f"{max(peaks):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/viewer"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    args = parser.parse_args()
    batch = sample_steps(load_chat_format(args.model), args.output / "batch.parquet")
    rows = []
    with chromium() as browser:
        for iterations in (500, 1, STEPS):
            write_run(args.output / "run", batch, iterations)
            rows.append(measure(browser, args.output / "run", iterations))
    print_table(["Iterations x steps", "Server start, s", *(f"{name}, s" for name in PAGES), "Peak MB"], rows)


if __name__ == "__main__":
    main()
