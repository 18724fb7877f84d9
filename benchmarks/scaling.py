"""How cost grows: with the turns of an append-only episode, and with ten times the usual batch."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq

from agent_r1 import Action, AgentEnv, Observation, load_config
from agent_r1.flow.environment import Transition
from benchmarks.common import print_table, run_script

TURNS = 10
TRAINING_ONLY = ["trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=-1"]


class Conversation(AgentEnv):
    def reset(self, **row: Any) -> Observation:
        self._messages = row["raw_prompt"]
        return Observation(messages=self._messages)

    def step(self, action: Action) -> Transition:
        self._messages += [{"role": "assistant", "content": action.text}, {"role": "user", "content": "And another?"}]
        return Observation(messages=self._messages), self.rng.random(), False, {}


def append_only(output: Path) -> None:
    tasks = output / "conversation.json"
    tasks.write_text(json.dumps([{"prompt": "Tell me a fact about the sea."}]))
    overrides = [
        *TRAINING_ONLY,
        "recipe=null",
        f"data={{train_files:'{tasks}',max_response_length:16}}",
        "actor_rollout_ref={rollout:{n:1},actor:{use_kl_loss:false},model:{train_only:self_attn}}",
        f"actor_rollout_ref.rollout.agent={{default_agent_flow:agent_env_loop,max_steps:{TURNS}}}",
        "actor_rollout_ref.rollout.agent.flow_args.env_type=benchmarks.scaling:Conversation",
        "algorithm.use_kl_in_reward=false",
    ]
    run = run_script("countdown/run_reinforce.sh", overrides, output / "conversation")
    steps = pq.read_table(run.folder / "rollouts/train_000001.parquet").to_pylist()
    final = len(steps[-1]["prompt_ids"]) + len(steps[-1]["response_ids"])
    counts = [run.metrics[1][f"tokens/{name}"] for name in ("flat", "sampler", "policy")]
    header = ["Turns", "Final length", "As separate sequences", "Sampling", "Training"]
    print_table(header, [[len(steps), final, *(f"{count} ({count / final:.2f}x)" for count in counts)]])


def batch_size(output: Path) -> None:
    usual = load_config(["recipe=countdown", "profile=cpu"]).data.train_batch_size
    rows = []
    for tasks in (usual, 10 * usual):
        overrides = [*TRAINING_ONLY, f"data.train_batch_size={tasks}", "trainer.total_training_steps=2"]
        run = run_script("countdown/run_grpo.sh", overrides, output / f"batch{tasks}")
        rows.append([tasks, f"{fmean(line['timing_s/step'] for line in run.metrics[1:]):.1f}", f"{run.peak_gb:.2f}"])
    print_table(["Tasks", "Seconds per iteration", "Peak GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/scaling"))
    output = parser.parse_args().output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    append_only(output)
    batch_size(output)


if __name__ == "__main__":
    main()
