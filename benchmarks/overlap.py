"""Episodes per minute for each trainer.max_staleness up to 2, when tools wait as long as the update takes."""

import argparse
import asyncio
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from agent_r1 import AgentFlowBase, AgentFlowOutput, load_config, train
from agent_r1.runs.folder import RunFolder
from benchmarks.common import print_table

TASKS, ROLLOUTS = 2, 8
MOST_STALE = 2


class Waits(AgentFlowBase):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        step = await self.generate(row["raw_prompt"])
        await asyncio.sleep(self._seconds)
        step.reward_score = self.rng.random()
        return AgentFlowOutput([step])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--iterations", type=int, default=24)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/overlap"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    tasks = args.output / "tasks.jsonl"
    tasks.write_text("".join(json.dumps({"question": f"Name {n} things.", "answer": "-"}) + "\n" for n in range(99)))

    def means(staleness: int, seconds: float, iterations: int) -> dict[str, float]:
        agent = "actor_rollout_ref.rollout.agent"
        settings = [f"data.train_files={tasks}", f"data.train_batch_size={TASKS}", "data.max_response_length=4"]
        settings += [f"{agent}.default_agent_flow={__file__}:Waits", f"{agent}.flow_args.seconds={seconds}"]
        settings += [f"actor_rollout_ref.rollout.n={ROLLOUTS}", f"trainer.max_staleness={staleness}"]
        settings += ["trainer={val_before_train:false,test_freq:-1,save_freq:-1,resume_mode:disable}"]
        settings += [f"trainer.total_training_steps={iterations}", f"trainer.default_local_dir={args.output / 'run'}"]
        run = train(load_config([*settings, *args.overrides]))
        # The first iteration has nothing to overlap with, and the last ones have no batch to play meanwhile.
        lines = RunFolder(run).metrics()[MOST_STALE + 1 : -MOST_STALE]
        return {part: fmean(line[f"timing_s/{part}"] for line in lines) for part in ("gen", "update", "step")}

    wait = means(0, 0, 10)["update"]
    results = {staleness: means(staleness, wait, args.iterations) for staleness in range(MOST_STALE + 1)}
    rows = [
        [
            *(staleness, f"{each['gen']:.1f}", f"{each['update']:.1f}"),
            *(f"{60 * TASKS * ROLLOUTS / each['step']:.0f}", f"{results[0]['step'] / each['step']:.2f}"),
        ]
        for staleness, each in results.items()
    ]
    print(f"Tools wait {wait:.1f} s.")
    print_table(["max_staleness", "Waiting for episodes, s", "Update, s", "Episodes per minute", "Times as many"], rows)


if __name__ == "__main__":
    main()
