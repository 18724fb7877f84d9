"""What an iteration costs the driver, with an instant sampler and eight learners that only pickle their rows.

    python -m benchmarks.driver [--workers] [case ...]

A case is <env|gateway|http>,<rewrite|append>,<episodes>,<turns>. `rewrite` gives each step a fresh prompt of about
2,000 tokens, and `append` starts at 500 and adds about 150 a turn. `gateway` calls with the openai SDK, and `http` with
bare requests. Each case runs in a process of its own.
"""

import argparse
import asyncio
import gc
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from types import SimpleNamespace
from typing import Any

from agent_r1 import AgentEnv, Observation, Task, Trajectory, load_config, register_env, rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [f"{route},append,8,{turns}" for route in ("env", "gateway", "http") for turns in (40, 160)]
WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
AGENT = "actor_rollout_ref.rollout.agent"
TOKENS_PER_PASS = 32768
BUSY_CASE, BUSY_SECONDS = "busy,append,8,8", 0.05


def text(rng: Random, words: int) -> str:
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def next_prompt(shape: str, rng: Random, messages: list[Any], reply: str) -> list[Any]:
    if shape == "rewrite" or not messages:
        return [{"role": "user", "content": text(rng, 1870 if shape == "rewrite" else 450)}]
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": text(rng, 85)}]


class Env(AgentEnv):
    def __init__(self, shape: str, busy: float) -> None:
        self.shape, self.busy = shape, busy
        self.messages: list[Any] = []

    def reset(self, **row: Any) -> Any:
        return self.step(SimpleNamespace(text=""))[0]

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self.busy
        while time.thread_time() < until:
            sum(range(10_000))
        self.messages = next_prompt(self.shape, self.rng, self.messages, action.text)
        return Observation(messages=self.messages), self.rng.random(), False, {}


async def sdk_flow(task: Task, config: Any, shape: str, turns: int) -> Trajectory:
    client, reply = config.async_client(), ""
    messages: list[Any] = []
    for _ in range(turns):
        messages = next_prompt(shape, config.rng, messages, reply)
        reply = (await client.chat.completions.create(model="m", messages=messages)).choices[0].message.content
    return Trajectory(reward=config.rng.random())


async def http_flow(task: Task, config: Any, shape: str, turns: int) -> Trajectory:
    import aiohttp

    messages: list[Any] = []
    reply = ""
    async with aiohttp.ClientSession() as client:
        for _ in range(turns):
            messages = next_prompt(shape, config.rng, messages, reply)
            async with client.post(f"{config.base_url}/chat/completions", json={"messages": messages}) as response:
                reply = (await response.json())["choices"][0]["message"]["content"]
    return Trajectory(reward=config.rng.random())


class Instant:
    """A sampler that answers at once, and learners that only pickle their input."""

    sampler_is_separate, critic, cache_tokens = True, None, sys.maxsize

    def __init__(self, chat: Any) -> None:
        from agent_r1.backends.protocols.sampler import Sample
        from agent_r1.backends.verl import learner

        ids, eos = chat.encode(" ".join(WORDS[:20000])), chat.tokenizer.eos_token_id
        self._reply = lambda seed: Sample([*ids[(at := seed % (len(ids) - 50)) : at + 49], eos], [-0.5] * 50, "stop")
        limits: Any = dict.fromkeys(("score", "learn"), (TOKENS_PER_PASS, None))
        places = [learner.Layout(rank, 8, limits, None, True) for rank in range(8)]
        self.policy = learner.ShardedLearner("policy", self._ranks, places)
        self.reference_logprobs = self.policy.score

    async def sample(self, prompt: Any, params: Any) -> Any:
        await asyncio.sleep(0)
        return self._reply(params.seed)

    def _ranks(self, method: str, calls: list[Any]) -> list[Any]:
        import numpy as np

        for call in calls:
            pickle.dumps(call[0], 5)
        if method == "learn":
            return [(1.0, {"loss": 0.0})]
        return [{i: np.full(len(s.targets), -0.5) for row in call[0] for i, s in row.steps.items()} for call in calls]


def config_for(route: str, shape: str, turns: str, overrides: list[str]) -> Any:
    flow = f"{route},flow_args:{{shape:{shape},turns:{turns}}}"
    if route in ("env", "busy"):
        flow = f"agent_env_loop,flow_args:{{env_type:scale,shape:{shape},busy:{BUSY_SECONDS * (route == 'busy')}}}"
    agent = f"{AGENT}={{default_agent_flow:{flow},max_steps:{turns},max_concurrency:2048,isolation:thread}}"
    return load_config(["profile=cpu", "algorithm=grpo", "data.max_prompt_length=999999", agent, *overrides])


def measure(case: str, chat: Any, policy: Any, runner_class: Any) -> Any:
    from agent_r1.runs.rollouts import write_rollouts
    from agent_r1.trainer.metrics import rollout_metrics
    from agent_r1.trainer.update import Updater

    route, shape, count, turns, *overrides = case.split(",")
    config = config_for(route, shape, turns, overrides)
    tasks = [Task(f"t{n}", [{"role": "user", "content": "go"}]) for n in range(int(count) // 8)]
    runner = runner_class(config, chat, policy)
    if route == "busy":
        asyncio.run(runner.run(tasks, "starts the workers"))
    gc.freeze()
    before, clock, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic(), time.process_time()
    episodes = asyncio.run(runner.run(tasks, "0"))
    played, seconds = time.process_time(), time.monotonic() - clock
    if failed := [episode.traceback for episode in episodes if episode.error]:
        raise SystemExit(failed[0])
    rollout_metrics(episodes)
    updater = Updater(config, policy, 1, print)
    updater.update(updater.compute_advantages(episodes, 1))
    updated = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        write_rollouts(Path(folder) / "train.parquet", episodes, chat)
        size = (Path(folder) / "train.parquet").stat().st_size
    ended, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = {"rollout": played - started, "update": updated - played, "write": ended - updated, "cpu": ended - started}
    per_mb = 1e6 if sys.platform == "darwin" else 1e3
    return times | {"added MB": (peak - before) / per_mb, "file MB": size / 1e6, "rollout wall time": seconds}


def serve(cases: list[str]) -> None:
    """Prints a line of JSON for each case."""
    import aiohttp  # noqa: F401  (these three are imported before the clock starts)
    import openai.resources.chat  # noqa: F401

    import agent_r1.trainer.loop  # noqa: F401
    from agent_r1.chat.loading import load_chat_format
    from agent_r1.episodes.runner import EpisodeRunner

    register_env("scale")(Env)
    rollout(register="gateway")(sdk_flow)
    rollout(register="http")(http_flow)
    chat = load_chat_format(MODEL)
    chat.context_length, policy = None, Instant(chat)
    # What a run pays once, such as imports and the tokenizer's copy, would flatter the short cases.
    measure("env,append,8,2", chat, policy, EpisodeRunner)
    for case in cases:
        if not os.fork():
            measure(f"{case.split(',')[0].replace('busy', 'env')},append,8,2", chat, policy, EpisodeRunner)
            print(json.dumps(measure(case, chat, policy, EpisodeRunner)), flush=True)
            sys.exit()
        if os.wait()[1]:
            raise SystemExit(f"The case {case} failed.")


def run(checkout: Path, cases: list[str]) -> Any:
    environment = os.environ | {"PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--serve", *cases]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*CASES, "env,rewrite,128,20"])
    parser.add_argument("--workers", action="store_true", help="add an environment that computes, in 1 and 2 workers")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.cases)
    from benchmarks.common import ROOT, print_table

    busy = [f"{BUSY_CASE},{AGENT}.isolation=process,{AGENT}.max_processes={n}" for n in (1, 2) if args.workers]
    cases, rows = args.cases + busy, []
    for case, result in zip(cases, run(ROOT, cases), strict=True):
        rows.append([case.replace(f"{AGENT}.", ""), *(f"{value:.2f}" for value in result.values())])
    return print_table(["case", *result], sorted(rows))


if __name__ == "__main__":
    main()
