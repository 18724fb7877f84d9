import asyncio
import signal
import sys

import pytest

from agent_r1 import AgentR1Error, Termination
from agent_r1.episodes import stragglers
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.registry import load_module
from agent_r1.trainer.metrics import rollout_metrics
from tests.helpers import unruly
from tests.helpers.processes import started, wait_for
from tests.helpers.support import ROOT, ScriptedSampler, configure, make_task, play, tool_call

IN_ENVS = ["agent.default_agent_flow=agent_env_loop", "data.max_prompt_length=4000"]
IN_ENVS += [f"custom_reward_function.path={unruly.__file__}"]
FROZEN_RUN = """
import asyncio, sys
from agent_r1.processes.concurrency import call
from agent_r1.processes.watchdog import watching
from agent_r1.processes.signals import RunInterrupted
from agent_r1.trainer.stopping import StopRequest
from tests.helpers import unruly

async def play():
    with watching():
        innocent = asyncio.ensure_future(call(unruly.time.sleep, 600))
        await asyncio.sleep(0.1)
        print("playing", flush=True)
        await (call(unruly.power) if sys.argv[1] == "power" else call(unruly.block, 600))

stop = StopRequest()
with stop.listening():
    try:
        stop.run(asyncio.new_event_loop(), play())
    except RunInterrupted as interruption:
        sys.exit(128 + interruption.signal_number)
"""


def calling(call, **env_kwargs):
    return make_task(call, env_kwargs={"env_type": "tool", "tools": [unruly.wait, unruly.block], **env_kwargs})


def repeat_the_call(prompt):
    if "waited" in prompt or "blocked" in prompt:
        return "done"
    return tool_call("block", seconds=1.5) if "culprit" in prompt else tool_call("wait", block=1.5 * ("both" in prompt))


@pytest.mark.parametrize("culprit", ["culprit", "both"])
def test_an_async_tool_that_blocks_is_timed_out_and_its_neighbours_are_not(chat, culprit):
    tasks = [calling(text, tool_timeout=1) for text in ["healthy"] * 4 + [culprit] + ["healthy"] * 3]
    episodes, _ = play(chat, repeat_the_call, tasks, *IN_ENVS)
    assert [bool(episode.error) for episode in episodes] == [False] * 4 + [True] + [False] * 3
    assert episodes[4].termination == Termination.TIMEOUT and "blocked all episodes" in episodes[4].error


@pytest.mark.parametrize("how", ["plainly", "in a task", "odd"])
def test_an_exit_in_async_code_fails_the_episode(chat, how):
    task = make_task(how=how, env_kwargs={"env_type": "tests.helpers.unruly:Quitter"})
    (episode,), _ = play(chat, ["hi"], [task], *IN_ENVS)
    assert ("BaseException('odd')" if how == "odd" else "SystemExit(0)") in episode.error


def test_an_exit_on_import_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(AgentR1Error, match=r"script.py raised SystemExit\(0\)"):
        load_module(str(tmp_path / "script.py"))


def test_a_hung_episode_is_named_while_it_hangs_and_durations_are_logged(chat, monkeypatch):
    monkeypatch.setattr(stragglers, "MIN_SECONDS", 0.1)
    named, warnings = asyncio.Event(), []

    async def hang() -> str:
        await named.wait()
        return "waited"

    def warn(message):
        warnings.append(message)
        named.set()

    tasks = [make_task(text, name=text, env_kwargs={"env_type": "tool", "tools": [hang]}) for text in ("a", "b", "odd")]
    sampler = ScriptedSampler(
        chat, lambda text: tool_call("hang") if "\nodd" in text and "waited" not in text else "ok"
    )
    episodes = asyncio.run(EpisodeRunner(configure("rollout.n=1", *IN_ENVS), chat, sampler, warn).run(tasks))
    (warning,) = warnings
    assert "Episode odd:0 is still running" in warning and ".hang for" in warning
    metrics = rollout_metrics(episodes)
    assert metrics["timing_s/episode_max"] == episodes[2].seconds > metrics["timing_s/episode_median"] > 0


@pytest.mark.parametrize(
    ("call", "number", "code"), [("power", signal.SIGTERM, -signal.SIGKILL), ("block", signal.SIGINT, 130)]
)
def test_the_watchdog_names_a_frozen_call_and_a_signal_ends_the_run(tmp_path, call, number, code):
    log = tmp_path / "log"
    with started([sys.executable, "-c", FROZEN_RUN, call], log, PYTHONPATH=str(ROOT)) as run:
        wait_for(lambda: f"s in {call}. " in log.read_text() or run.poll() is not None)
        assert "agent.isolation=auto" in log.read_text()
        run.send_signal(number)
        assert run.wait(60) == code
