"""Sampling speed by architecture, beside that of another checkout such as the first release.

python -m benchmarks.architectures --release PATH

The models have random weights and their namesakes' widths. Layers and vocabulary are cut by the same factor.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SIZES = (*WIDTHS, "num_hidden_layers", "vocab_size")
GEMMA_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"]
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Gemma 3 270M / 6": (
        "gemma3_text",
        (640, 2048, 4, 1, 256, 3, 43690),
        {"sliding_window": 512, "layer_types": GEMMA_LAYERS},
    ),
    "Qwen3.5 0.8B / 6": ("qwen3_5_text", (1024, 3584, 8, 2, 256, 4, 41386), {"linear_num_value_heads": 16}),
    "SmolLM2 135M / 5": ("llama", (576, 1536, 9, 3, 64, 6, 9830), {}),
    "Qwen2.5 0.5B / 6": ("qwen2", (896, 4864, 14, 2, 64, 4, 25322), {}),
}
REQUESTS = 64
CASES = [
    # model, different prompts, their length, the replies' length
    ("Gemma 3 270M / 6", 8, 576, 16),
    ("Qwen3.5 0.8B / 6", 8, 128, 16),
    ("Qwen3.5 0.8B / 6", 64, 8, 8),
    ("SmolLM2 135M / 5", 8, 128, 16),
    ("Qwen2.5 0.5B / 6", 8, 128, 16),
]
CACHE_BYTES, CACHE_TOKENS, PASS_TOKENS = 1e9, 2**15, 1024


def make_sampler(name: str, reply: int) -> tuple[Any, Any]:
    """From whichever checkout is on the path."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    is_release = find_spec("agent_r1.backends.local.engines") is not None
    architecture, tuning, engines, networks, samplers = (
        import_module(f"agent_r1.{'backends.local' if is_release else 'engine'}.{module}")
        for module in ("architecture", "cpu_tuning", "engines", "network", "sampler")
    )
    tuning.keep_freed_memory()
    torch.manual_seed(0)
    model_type, sizes, changes = MODELS[name]
    shape = dict(zip(SIZES, sizes, strict=True))
    config = AutoConfig.for_model(model_type, **shape, **changes, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    network = networks.ModelRunner(model, architecture.enable_tree(model, 1024) is None, PASS_TOKENS)
    if network.uses_tree:
        engine = engines.TreeEngine(network, CACHE_TOKENS)
    elif is_release:
        engine = engines.PlainEngine(network)
    else:
        engine = import_module("agent_r1.engine.engine_choice").engine_without_tree(network, CACHE_BYTES)
    tuning.speed_up_decoding(model, reply)
    return samplers.LocalSampler(engine, (), str, ThreadPoolExecutor(1)), model


def measure(name: str, different: int, length: int, reply: int) -> dict[str, Any]:
    from agent_r1.backends.protocols.sampler import SamplingParams

    sampler, model = make_sampler(name, reply)
    rng = random.Random(0)
    prompts = [[rng.randrange(1000) for _ in range(length)] for _ in range(different)]
    passes: list[int] = []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))

    async def sample_all() -> list[Any]:
        params = [SamplingParams(max_tokens=reply, seed=seed) for seed in range(REQUESTS)]
        return await asyncio.gather(*(sampler.sample(prompts[p.seed * different // REQUESTS], p) for p in params))

    start = time.process_time()
    replies = [sample.token_ids for sample in asyncio.run(sample_all())]
    return {"seconds": time.process_time() - start, "passes": len(passes), "replies": replies}


def measure_in(checkout: Path) -> list[dict[str, Any]]:
    settings = {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    command = [sys.executable, "-P", str(Path(__file__).resolve()), "--measure"]
    return json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=checkout).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps([measure(*case) for case in CASES]))
        return
    if not (args.release and (args.release / "agent_r1").is_dir()):
        parser.error("--release must name a checkout of agent_r1.")
    print("| Shape | Different prompts | Prompt + reply | Release | Now | Speed-up | Same replies |")
    print("|---" * 7 + "|")
    results = [measure_in(checkout) for checkout in (args.release, Path(__file__).parent.parent)]
    for (name, different, length, reply), old, new in zip(CASES, *results, strict=True):
        costs = " | ".join(f"{each['seconds']:.2f} s, {each['passes']} passes" for each in (old, new))
        same = sum(first == second for first, second in zip(old["replies"], new["replies"], strict=True))
        speed_up = old["seconds"] / new["seconds"]
        print(f"| {name} | {different} | {length} + {reply} | {costs} | {speed_up:.2f}x | {same} |")


if __name__ == "__main__":
    main()
