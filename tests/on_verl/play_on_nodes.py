"""Run by test_nodes.py as a process of its own, since Ray reads its token only once."""

import asyncio
import os
import sys

import psutil

from agent_r1.backends.verl.cluster import connected
from agent_r1.chat.loading import load_chat_format
from agent_r1.episodes.runner import EpisodeRunner
from tests.helpers import unruly
from tests.helpers.processes import is_running, wait_for
from tests.helpers.support import ScriptedSampler, configure, make_task, tool_call

WAYS_TO_FAIL = {
    "power": "act gave no answer within 20 s",
    "grow": "the tool act used more memory than 0.3 GB",
    "crash": "The worker process of the tool act died (Killed)",
    "outage": "Refusal: refused: outage",
}


def main(address, model):
    config = configure(
        *("backend=verl", f"trainer.ray_address='{address}'", "rollout.n=1", "data.max_prompt_length=6000"),
        f"custom_reward_function.path={unruly.__file__}",
        "agent={default_agent_flow:agent_env_loop,isolation:cluster,process_memory_gb:0.3}",
    )
    chat = load_chat_format(model)

    def policy(prompt):
        return next((tool_call("act", what=way) for way in WAYS_TO_FAIL if f"please {way}" in prompt), "fine")

    def play(tasks):
        return asyncio.run(runner.run(tasks))

    def locate(**row):
        env = {"env_type": f"{unruly.__file__}:Locator"}
        return play([make_task(name=name, env_kwargs=env, **row) for name in "abcd"])

    with connected(config):
        runner = EpisodeRunner(config, chat, ScriptedSampler(chat, policy))
        episodes = locate(ballast="x" * 3_000_000)
        assert [(episode.error, episode.reward) for episode in episodes] == [(None, 3_000_000)] * 4
        workers = [psutil.Process(int(episode.metrics["pid"])) for episode in episodes]
        actors = {worker.parents()[2] for worker in workers}
        nodes = {actor.parent() for actor in actors}
        assert [node.name() for node in nodes] == ["raylet"] * 2 and os.getpid() not in {node.ppid() for node in nodes}

        tools = {"env_type": "tool", "tools": [unruly.act], "tool_timeout": 20}
        episodes = play([make_task(f"please {way}", name=way, env_kwargs=tools) for way in WAYS_TO_FAIL])
        for episode, cause in zip(episodes, WAYS_TO_FAIL.values(), strict=True):
            assert cause in episode.error, episode.error

        lost, kept = actors
        orphans = lost.children(recursive=True)
        lost.kill()
        wait_for(lambda: not any(map(is_running, orphans)))
        assert all("node 127.0.0.1 are lost" in episode.error for episode in locate(ballast="") if episode.error)
        episodes = locate(ballast="")
        assert [episode.error for episode in episodes] == [None] * 4
        assert {psutil.Process(int(episode.metrics["pid"])).parents()[2] for episode in episodes} == {kept}
        family = [kept, *kept.children(recursive=True)]
    wait_for(lambda: not any(map(is_running, family)))
    assert all("left its Ray cluster" in episode.error for episode in locate(ballast=""))
    assert not sys.modules["ray"].is_initialized()


if __name__ == "__main__":
    main(*sys.argv[1:])
