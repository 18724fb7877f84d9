"""Seconds per GRPO iteration, ours against TRL's, on the same prompts with every row and every weight trained."""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import pyarrow.parquet as pq

from agent_r1.engine.cpu_tuning import linear
from agent_r1.engine.packed_linear import can_pack
from agent_r1.trajectory import Message
from benchmarks import tool_loop, weather_agent
from benchmarks.common import ROOT, Run, print_table, run_script
from recipes.countdown.puzzles import Puzzle, generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_HALF_BILLION = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "vocab_size": 151_936,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
SMOL_135_MILLION = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "vocab_size": 49_152,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
SHAPES = {"cpu": SMOL_135_MILLION, "cuda": QWEN_HALF_BILLION}
WEIGHTS = {"cpu": (106_203_456, 28_311_552), "cuda": (357_898_112, 136_134_656)}
"""In the body and in the head of each device's model."""
TRL = "trl==1.21.0"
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
    rows_per_pass: int = ROLLOUTS
    """On a CPU a group at a time: TRL would need over 20 GB for all 64 rows of the short workload."""
    device: str = "cpu"
    turns: int = 1

    @property
    def completion_tokens(self) -> int:
        return self.turns * self.reply_tokens + (self.turns - 1) * tool_loop.RESULT_TOKENS

    def prompt(self, puzzle: Puzzle) -> list[Message]:
        numbers = [str(number) for number in sorted(puzzle.numbers, reverse=True)]
        if self.name != "short":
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
    Workload("short", tasks=64, prompt_tokens=220, reply_tokens=16, rows_per_pass=128, device="cuda"),
    Workload("long", tasks=32, prompt_tokens=70, reply_tokens=512, rows_per_pass=32, device="cuda"),
    Workload("agent", tasks=8, prompt_tokens=200, reply_tokens=48, turns=2),
    Workload("multi-turn", tasks=2, prompt_tokens=500, reply_tokens=32, rows_per_pass=4, turns=8),
    Workload("multi-turn", tasks=16, prompt_tokens=500, reply_tokens=32, rows_per_pass=16, device="cuda", turns=8),
]


@dataclass(frozen=True)
class Precision:
    arithmetic: str
    """Of both trainers. TRL's weights have it too, which is its fastest way. Ours stay in float32."""
    our_sampler: str = "null"


def precision_named(name: str, device: str) -> Precision:
    import torch

    if name == "float32":
        return Precision("float32")
    if device == "cuda":
        return Precision("bfloat16")
    arithmetic = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return Precision(arithmetic, "int8" if can_pack("int8") else "null")


def _question(target: int, numbers: list[str]) -> Message:
    return {"role": "user", "content": f"Target: {target}. Numbers: {' '.join(numbers)}"}


def random_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """No two rewards are equal, so no advantage is zero and no row can be skipped."""
    return random.random()


def offline_tokenizer() -> Any:
    """One that is trained on the manual and the prompts, for a machine that downloads nothing."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    prompts = (each.prompt(puzzle) for each in WORKLOADS for puzzle in islice(generate(3), 50))
    texts = [*(page.read_text() for page in ROOT.glob("docs/*.md")), *map(json.dumps, prompts)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False)
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|im_end|>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, chat_template=tool_loop.TEMPLATE, **ends)


def save_random_model(tokenizer_path: str, device: str, folder: Path) -> str:
    """SmolLM2-135M's shape, or Qwen2.5-0.5B's for a GPU. With random weights, replies run to their limit."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen2Config

    tokenizer = offline_tokenizer() if tokenizer_path == "offline" else AutoTokenizer.from_pretrained(tokenizer_path)
    kind, shape = (Qwen2Config, QWEN_HALF_BILLION) if device == "cuda" else (LlamaConfig, SMOL_135_MILLION)
    config = kind(**shape, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trl_python() -> Path:
    if importlib.util.find_spec("trl"):
        return Path(sys.executable)
    environment = ROOT / ".venv-trl"
    python = environment / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", "torch", "pillow", TRL], check=True
    )
    return python


def run_ours(
    workload: Workload, precision: Precision, model: str, prompts: list[list[Message]], iterations: int, folder: Path
) -> Run:
    tasks = folder / "tasks.json"
    tasks.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    pass_tokens = workload.rows_per_pass * (workload.prompt_tokens + workload.completion_tokens)
    overrides = [
        "recipe=null",
        f"profile={'gpu' if workload.device == 'cuda' else 'cpu'}",
        f"actor_rollout_ref={{model:{{path:'{model}',enable_gradient_checkpointing:false}},rollout:{{n:{ROLLOUTS}}}}}",
        f"actor_rollout_ref.actor={{use_kl_loss:false,optim:{{lr:{LR}}}}}",
        # As many tokens per forward pass as TRL gets.
        f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={pass_tokens}",
        "custom_reward_function={path:benchmarks.speed,name:random_score}",
        f"data={{train_files:'{tasks}',shuffle:false,train_batch_size:{workload.tasks}}}",
        f"data.max_response_length={workload.reply_tokens}",
        f"trainer={{total_training_steps:{iterations},val_before_train:false,test_freq:-1,save_freq:-1}}",
        f"actor_rollout_ref.model.dtype={precision.arithmetic}",
        f"actor_rollout_ref.rollout.dtype={precision.our_sampler}",
    ]
    if workload.name == "agent":
        overrides += weather_agent.overrides(folder.parent)
    elif workload.turns > 1:
        overrides += tool_loop.overrides(model, workload.turns, workload.prompt_tokens + workload.completion_tokens)
    return run_script("countdown/run_grpo.sh", overrides, folder / "ours")


def run_trl(
    workload: Workload, precision: Precision, model: str, prompts: list[list[Message]], iterations: int, folder: Path
) -> dict[str, Any]:
    settings = {"model": model, "rollouts": ROLLOUTS, "lr": LR, "iterations": iterations, "prompts": prompts}
    settings |= {"arithmetic": precision.arithmetic, "completion_tokens": workload.completion_tokens}
    if workload.name == "agent":
        settings |= weather_agent.trl_settings(folder.parent, prompts, min(folder.glob("ours/rollouts/train_*")))
    elif workload.turns > 1:
        settings |= {"chat_template": tool_loop.TEMPLATE, "tool_result": tool_loop.result_text(model)}
    (folder / "settings.json").write_text(json.dumps(settings | vars(workload)))
    command = [trl_python(), ROOT / "benchmarks/speed_trl.py", folder / "settings.json", folder / "trl.json"]
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    return json.loads((folder / "trl.json").read_text())


def matmul_flops(device: str, dtype_name: str) -> float:
    """The best rate of this machine on a large product of the model's own shape."""
    import torch

    rows, inner, columns = (2048, 576, 1536) if device == "cpu" else (2**17, 896, 4864)
    dtype = getattr(torch, dtype_name)
    left, right = (torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, inner), (columns, inner)))
    seconds = []
    for _ in range(30):
        started = time.perf_counter()
        linear(left, right)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * rows * inner * columns / min(seconds)


def needed_flops(rollouts: Path, device: str) -> float:
    """Per weight and distinct token, 2 operations to sample and 6 to train; the head only where a token is drawn.

    Attention costs as much for each key that a token sees as twice the model's width in weights would, in each layer.
    """
    keys_seen: dict[int, int] = {}
    predictors = set()
    for row in pq.read_table(rollouts).to_pylist():
        assert row["advantage"] != 0, "a row was not trained"
        tokens = row["prompt_ids"] + row["response_ids"]
        prefixes = list(accumulate(tokens[:-1], lambda prefix, token: hash((prefix, token))))
        keys_seen.update((prefix, depth) for depth, prefix in enumerate(prefixes, 1))
        predictors.update(prefixes[len(row["prompt_ids"]) - 1 :])
    (body, head), shape = WEIGHTS[device], SHAPES[device]
    attention = 2 * shape["hidden_size"] * shape["num_hidden_layers"] * sum(keys_seen.values())
    return 8 * (body * len(keys_seen) + head * len(predictors) + attention)


def token_counts(rollouts: Path) -> tuple[int, int]:
    """The tokens that were sampled, and those of the whole conversations."""
    rows = pq.read_table(rollouts).to_pylist()
    lengths = {row["trajectory_id"]: len(row["prompt_ids"]) + len(row["response_ids"]) for row in rows}
    return sum(len(row["response_ids"]) for row in rows), sum(lengths.values())


def _times(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({', '.join(f'{each:.2f}' for each in seconds)})"


def measure(workload: Workload, precision: Precision, model: str, iterations: int, folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    prompts = [workload.prompt(puzzle) for puzzle in islice(generate(3), workload.tasks * iterations)]
    if workload.name == "agent":
        model, prompts = weather_agent.warm_start(folder.parent), weather_agent.prompts(folder.parent, len(prompts))
    elif workload.turns > 1:
        prompts = [tool_loop.lengthened(prompt, workload.prompt_tokens, model) for prompt in prompts]
    ours = run_ours(workload, precision, model, prompts, iterations, folder)
    rollouts = list(ours.folder.glob("rollouts/train_*"))
    flops = fmean(needed_flops(path, workload.device) for path in rollouts)
    rate = matmul_flops(workload.device, precision.arithmetic)
    trl = run_trl(workload, precision, model, prompts, iterations, folder)

    sampled, whole = (fmean(counts) for counts in zip(*(token_counts(path) for path in rollouts), strict=True))
    seconds = [line["timing_s/step"] for line in ours.metrics[1:]]

    def mean(key: str) -> float:
        return fmean(line[key] for line in ours.metrics[1:])

    return [
        f"{workload.name}: {workload.tasks} x {ROLLOUTS}",
        precision.arithmetic + ("" if precision.our_sampler == "null" else f", our sampler {precision.our_sampler}"),
        f"{trl['sampled_tokens']:,.0f} / {sampled:,.0f}",
        f"{trl['flat_tokens']:,.0f} / {whole:,.0f} / {mean('tokens/policy'):,.0f}",
        _times(trl["seconds"]),
        _times(seconds),
        f"{median(trl['seconds']) / median(seconds):.1f}x",
        f"{flops / rate:.2f} s at {rate / 1e9:,.0f} GFLOP/s",
        # A quarter of the operations are the sampler's.
        f"{mean('timing_s/gen') - flops / rate / 4:.2f} / {mean('timing_s/update') - 3 * flops / rate / 4:.2f} / "
        f"{mean('timing_s/step') - mean('timing_s/gen') - mean('timing_s/update'):.2f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=3, help="per trainer and workload; medians are compared")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/speed"))
    names, precisions = ["short", "long", "multi-turn", "agent"], ["float32", "fastest"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--random-weights", action="store_true", help="needs only the tokenizer, but for `agent`")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: a larger, random model")
    parser.add_argument("--tokenizer", default=MODEL, help="the random model's, or `offline`")
    args = parser.parse_args()
    output = args.output.resolve()
    random_model = save_random_model(args.tokenizer, args.device, output / "model")
    rows = []
    for workload in WORKLOADS:
        if workload.name in args.workloads and workload.device == args.device:
            is_random = args.random_weights or args.device == "cuda" or workload.turns > 1
            for name in args.precisions:
                precision, folder = precision_named(name, args.device), output / f"{workload.name}-{name}"
                rows.append(measure(workload, precision, random_model if is_random else MODEL, args.iterations, folder))
    tokens = ["Sampled tokens: TRL's / ours", "All tokens: TRL's / ours / ours in the tree"]
    floor = ["Arithmetic floor", "Above it: sampling / update / the rest"]
    print_table(["Workload", "Precision", *tokens, "TRL", "Ours", "Speed-up", *floor], rows)


if __name__ == "__main__":
    main()
