"""Seconds per GRPO iteration, ours against TRL's, on the same prompts with every row and every weight trained."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import pyarrow.parquet as pq

from agent_r1.trajectory import Message
from benchmarks.common import ROOT, Run, print_table, run_script
from recipes.countdown.puzzles import Puzzle, generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BODY_WEIGHTS, HEAD_WEIGHTS = 106_203_456, 28_311_552
TRL = "trl==1.20.0"
ROLLOUTS = 8
LR = 1e-6
INSTRUCTION = (
    "You are solving Countdown puzzles. Combine the numbers with plus, minus, times and divide to reach the target. "
    "Use each number once. Reply with the expression only."
)
EXAMPLES = [(75, "58 + 31 - 14"), (27, "86 - 47 - 12"), (38, "72 - 50 + 16"), (79, "41 + 23 + 15")]


@dataclass(frozen=True)
class Workload:
    name: str
    tasks: int
    prompt_tokens: int
    reply_tokens: int

    def prompt(self, puzzle: Puzzle) -> list[Message]:
        numbers = [str(number) for number in sorted(puzzle.numbers, reverse=True)]
        if self.name == "long":
            request = f"Make {puzzle.target} from the numbers {', '.join(numbers)}, using each once. "
            return [
                {"role": "user", "content": request + "Think step by step, and explain each step of your reasoning."}
            ]
        messages = [{"role": "system", "content": INSTRUCTION}]
        for target, answer in EXAMPLES:
            messages += [_question(target, answer.split()[::2]), {"role": "assistant", "content": answer}]
        return [*messages, _question(puzzle.target, numbers)]


WORKLOADS = [
    Workload("short", tasks=8, prompt_tokens=220, reply_tokens=11),
    Workload("long", tasks=2, prompt_tokens=70, reply_tokens=128),
]


def _question(target: int, numbers: list[str]) -> Message:
    return {"role": "user", "content": f"Target: {target}. Numbers: {' '.join(numbers)}"}


def random_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """No two rewards are equal, so no advantage is zero and no row can be skipped."""
    return random.random()


def trl_python() -> Path:
    environment = ROOT / ".venv-trl"
    python = environment / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", "torch", TRL], check=True)
    return python


def run_ours(workload: Workload, prompts: list[list[Message]], iterations: int, folder: Path) -> Run:
    tasks = folder / "tasks.json"
    tasks.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    group_tokens = ROLLOUTS * (workload.prompt_tokens + workload.reply_tokens)
    overrides = [
        "recipe=null",
        f"actor_rollout_ref={{model:{{path:{MODEL}}},rollout:{{n:{ROLLOUTS}}}}}",
        f"actor_rollout_ref.actor={{use_kl_loss:false,optim:{{lr:{LR}}}}}",
        # A group's tokens per forward pass, as TRL gets.
        f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={group_tokens}",
        "custom_reward_function={path:benchmarks.speed,name:random_score}",
        f"data={{train_files:'{tasks}',shuffle:false,train_batch_size:{workload.tasks}}}",
        f"data.max_response_length={workload.reply_tokens}",
        f"trainer={{total_training_steps:{iterations},val_before_train:false,test_freq:-1,save_freq:-1}}",
    ]
    return run_script("countdown/run_grpo.sh", overrides, folder / "ours")


def run_trl(workload: Workload, prompts: list[list[Message]], iterations: int, folder: Path) -> dict[str, Any]:
    settings = {"model": MODEL, "rollouts": ROLLOUTS, "lr": LR, "iterations": iterations, "prompts": prompts}
    (folder / "settings.json").write_text(json.dumps(settings | vars(workload)))
    command = [trl_python(), ROOT / "benchmarks/speed_trl.py", folder / "settings.json", folder / "trl.json"]
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    return json.loads((folder / "trl.json").read_text())


def matmul_flops() -> float:
    """The best rate of this machine on a large product of the model's own shape."""
    import torch

    left, right = torch.randn(2048, 576), torch.randn(576, 1536)
    seconds = []
    for _ in range(30):
        started = time.perf_counter()
        torch.mm(left, right)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048 * 576 * 1536 / min(seconds)


def needed_flops(rollouts: Path) -> float:
    """Per weight and distinct token, 2 operations to sample and 6 to train; the head only where a token is drawn."""
    nodes, predictors = set(), set()
    for row in pq.read_table(rollouts).to_pylist():
        assert row["advantage"] != 0, "a row was not trained"
        tokens = tuple(row["prompt_ids"] + row["response_ids"])
        nodes |= {tokens[:end] for end in range(1, len(tokens))}
        predictors |= {tokens[:end] for end in range(len(row["prompt_ids"]), len(tokens))}
    return 8 * (BODY_WEIGHTS * len(nodes) + HEAD_WEIGHTS * len(predictors))


def _times(seconds: list[float]) -> str:
    return f"{median(seconds):.1f} s ({', '.join(f'{each:.1f}' for each in seconds)})"


def measure(workload: Workload, iterations: int, folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    prompts = [workload.prompt(puzzle) for puzzle in islice(generate(3), workload.tasks * iterations)]
    ours = run_ours(workload, prompts, iterations, folder)
    flops, rate = fmean(map(needed_flops, ours.folder.glob("rollouts/train_*"))), matmul_flops()
    trl = run_trl(workload, prompts, iterations, folder)

    seconds = [line["timing_s/step"] for line in ours.metrics[1:]]

    def mean(key: str) -> float:
        return fmean(line[key] for line in ours.metrics[1:])

    return [
        f"{workload.name}: {workload.tasks} x {ROLLOUTS}",
        f"{mean('prompt_length/mean'):.0f} + {mean('response_length/mean'):.0f}",
        f"{trl['flat_tokens']:,.0f} / {mean('tokens/flat'):,.0f} / {mean('tokens/policy'):,.0f}",
        _times(trl["seconds"]),
        _times(seconds),
        f"{median(trl['seconds']) / median(seconds):.1f}x",
        f"{flops / rate:.1f} s at {rate / 1e9:.0f} GFLOP/s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=3, help="per trainer and workload; medians are compared")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/speed"))
    parser.add_argument("--workloads", nargs="+", choices=["short", "long"], default=["short", "long"])
    args = parser.parse_args()
    chosen = [workload for workload in WORKLOADS if workload.name in args.workloads]
    rows = [measure(workload, args.iterations, args.output.resolve() / workload.name) for workload in chosen]
    tokens = "Tokens: TRL's / ours flat / ours in the tree"
    print_table(["Workload", "Prompt + reply", tokens, "TRL", "Ours", "Speed-up", "Arithmetic floor"], rows)


if __name__ == "__main__":
    main()
