"""Tokens and CPU time of one update in verl's worker on the multi-turn workload, with trees and with chains alone."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agent_r1 import load_config
from agent_r1.backends.merging import merge
from agent_r1.backends.protocols.learner import TokenBatch, TrainingSample
from agent_r1.backends.verl.cluster import LOOPBACK, verl_environment
from agent_r1.backends.verl.learner import ShardedLearner, make_learners
from agent_r1.backends.verl.rows import trees
from agent_r1.backends.verl.settings import verl_settings
from agent_r1.config.schema import Config
from agent_r1.engine.tree import pack
from benchmarks.common import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS, ROLLOUTS, TURNS, PROMPT, REPLY, RESULT = 2, 8, 8, 500, 32, 64


def workload(vocabulary: int) -> list[TrainingSample]:
    rng, rows = np.random.default_rng(0), []
    for _ in range(TASKS):
        prompt = rng.integers(vocabulary, size=PROMPT)
        for _ in range(ROLLOUTS):
            tokens = np.concatenate([prompt, rng.integers(vocabulary, size=TURNS * (REPLY + RESULT))])
            starts = PROMPT + (REPLY + RESULT) * np.arange(TURNS)
            rows += [TrainingSample(tokens[: start + REPLY], np.arange(start, start + REPLY), {}) for start in starts]
    return rows


def print_tokens(rows: list[TrainingSample], budget: int) -> None:
    local = sum(len(tree.tokens) for tree in pack([row.tokens[:-1] for row in rows], budget))
    found: dict[str, Any] = {f"verl's trees, {ranks} ranks": trees(rows, ranks, budget) for ranks in (1, 2, 4, 8)}
    counts = {
        name: sum(len(row.tokens) for row in each) for name, each in {**found, "chains": merge(rows, True)}.items()
    }
    table = [[name, count, f"{count / local:.2f}"] for name, count in {"the local tree": local, **counts}.items()]
    print_table(["Layout", "Tokens", "Ratio"], table)


def policy_in_this_process(config: Config, folder: Path) -> ShardedLearner:
    from agent_r1.backends.verl.worker import Worker

    worker = Worker(verl_settings(config), False, False, config.actor_rollout_ref.model)

    def call(method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        return [getattr(worker, method)(*arguments[0])]

    return make_learners(call, [worker.build(folder)], False, print)["policy"]


def loss(batch: TokenBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -batch.outputs["logprobs"].sum() / (TASKS * ROLLOUTS * TURNS * REPLY), {}


def print_times(
    rows: list[TrainingSample], overrides: list[str], budgets: dict[bool, int], repeats: int, folder: Path
) -> None:
    learners = {}
    for uses_tree, budget in budgets.items():
        own = [f"actor_rollout_ref.model.use_prefix_tree={uses_tree}"]
        config = load_config([*overrides, *own, f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={budget}"])
        os.environ.update(verl_environment(config))
        learner = learners[uses_tree] = policy_in_this_process(config, folder)
        learner.update(rows[:1], loss, 0.0)
    seconds: dict[bool, list[float]] = {uses_tree: [] for uses_tree in learners}
    norms = {}
    for _ in range(repeats):
        for uses_tree, learner in learners.items():
            started = time.process_time()
            norms[uses_tree] = learner.update(rows, loss, 0.0).grad_norm
            seconds[uses_tree].append(time.process_time() - started)
    table = [
        [name, budgets[key], ", ".join(f"{each:.1f}" for each in seconds[key]), f"{norms[key]:.6f}"]
        for name, key in (("trees", True), ("chains", False))
    ]
    print_table(["Layout", "Tokens per pass", "CPU-seconds", "Gradient norm"], table)
    print(f"Trees are {median(seconds[False]) / median(seconds[True]):.2f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="of SmolLM2-135M's 30. The vocabulary shrinks alike")
    parser.add_argument("--tree-tokens", type=int, default=8192, help="per pass")
    parser.add_argument(
        "--chain-tokens",
        type=int,
        default=1280,
        help="per pass: one chain, since without FlashAttention packing is slow",
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shape = AutoConfig.from_pretrained(MODEL)
    # The output layer so keeps its share of the work.
    shape.vocab_size = shape.vocab_size * args.layers // shape.num_hidden_layers
    shape.num_hidden_layers = args.layers
    rows = workload(shape.vocab_size)
    print_tokens(rows, args.tree_tokens)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(shape, dtype=torch.float32).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        os.environ.update(LOOPBACK | one_rank | {"DIST_INIT_METHOD": (folder / "rendezvous").as_uri()})
        overrides = ["profile=cpu", "backend=verl", f"actor_rollout_ref.model.path='{folder}'"]
        overrides += [f"data.max_prompt_length={len(rows[-1].tokens) - REPLY}", f"data.max_response_length={REPLY}"]
        print_times(rows, overrides, {True: args.tree_tokens, False: args.chain_tokens}, args.repeats, folder)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
