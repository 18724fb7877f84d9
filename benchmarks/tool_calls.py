"""How often a real model calls a tool rightly and uses its result: greedy, on products that it cannot work out."""

import argparse
import random
from typing import Any

from agent_r1 import Task, load_config, read_reply
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.evaluation import loaded_policy


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> bool:
    return str(ground_truth) in read_reply(solution_str).content.replace(",", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tasks", type=int, default=8)
    args = parser.parse_args()
    tool = "{env_type:tool,tools:['benchmarks.tool_calls:multiply']}"
    flow = f"{{default_agent_flow:agent_env_loop,max_steps:2,flow_args:{tool}}}"
    settings = [f"actor_rollout_ref.model.path='{args.model}'", f"actor_rollout_ref.rollout.agent={flow}"]
    settings += ["custom_reward_function.path=benchmarks.tool_calls", "data.max_response_length=56"]
    config = load_config([*settings, "actor_rollout_ref.actor.use_kl_loss=false"])
    rng = random.Random(0)
    pairs = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(args.tasks)]
    question = "Use the tool to multiply {} by {}."
    tasks = [
        Task(f"{a}x{b}", [{"role": "user", "content": question.format(a, b)}], ground_truth=a * b) for a, b in pairs
    ]
    with loaded_policy(config, tasks, Terminal()) as model:
        episodes = model.roll_out(tasks, True)
    for episode in episodes:
        print(episode.error or [str(step.model_response) for step in episode.steps])
    called = sum(each.metrics["tool_calls"] > each.metrics["malformed_tool_calls"] for each in episodes)
    right = sum(bool(each.is_correct) for each in episodes)
    print(f"Of {len(tasks)}: {called} made a valid call, and {right} then answered rightly.")


if __name__ == "__main__":
    main()
