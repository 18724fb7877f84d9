"""CPU-seconds on one thread to sample 16 replies and to take their gradient, in each precision."""

import time
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoTokenizer

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.cpu_tuning import keep_freed_memory, limit_fragmentation, speed_up_decoding, speed_up_training
from agent_r1.engine.engines import TreeEngine
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.models import load_model
from agent_r1.engine.packed_linear import can_pack
from agent_r1.engine.request import Request
from benchmarks.common import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Make 75 from the numbers 58, 31, 14, using each once. Think step by step."
REPLIES, REPLY_TOKENS = 16, 48


def untune(model: torch.nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("forward", None)


def sample(network: ModelRunner, prompt: list[int]) -> tuple[float, list[TrainingSample]]:
    """The time includes the making of any copy of the weights."""
    engine, started = TreeEngine(network, 4096), time.process_time()
    requests = [Request(list(prompt), SamplingParams(max_tokens=REPLY_TOKENS, seed=n), (), str) for n in range(REPLIES)]
    for request in requests:
        engine.admit(request)
    for _ in range(REPLY_TOKENS):
        engine.step()
    targets = np.arange(len(prompt), len(prompt) + REPLY_TOKENS)
    rows = [TrainingSample(np.array(each.tokens), targets, {"logprobs": np.array(each.logprobs)}) for each in requests]
    return time.process_time() - started, rows


def gradient_seconds(network: ModelRunner, rows: list[TrainingSample]) -> float:
    network.model.zero_grad()
    started = time.process_time()
    with network.keeping_casts():
        for _, outputs in network.micro_batches(rows):
            outputs["logprobs"].sum().backward()
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    limit_fragmentation()
    keep_freed_memory()
    messages = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model = load_model(MODEL, "cpu")
    assert enable_tree(model, 512) is None
    exact = ModelRunner(model, uses_tree=True, max_tokens=512)
    table = []
    for dtype in (None, "float32", *filter(can_pack, ("bfloat16", "int8"))):
        untune(model)
        if dtype:
            speed_up_training(model)
            speed_up_decoding(model, REPLY_TOKENS, dtype)
        seconds, rows = sample(exact, prompt)
        gap = np.abs(np.concatenate(exact.score(rows)) - np.concatenate([row.fields["logprobs"] for row in rows]))
        network = replace(exact, dtype=torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        training = "" if dtype == "int8" else f"{gradient_seconds(network, rows):.1f}"
        table.append([dtype or "float32, torch's layers", f"{seconds:.1f}", f"{gap.mean():.2g}", training])
    print_table(["Precision", "Sampling", "Mean gap in log-prob", "Gradient"], table)


if __name__ == "__main__":
    main()
