import os
import random
import subprocess
import sys

import psutil
import pytest

from agent_r1 import Termination
from tests.helpers import unruly
from tests.helpers.processes import wait_for
from tests.helpers.support import ROOT, make_task, play, tool_call

IN_WORKERS = ["agent.isolation=process", f"custom_reward_function.path={unruly.__file__}"]
IN_TURN = ["agent.default_agent_flow=agent_env_loop", "agent.max_concurrency=1", "data.max_prompt_length=6000"]


def with_tools(**more):
    return make_task(env_kwargs={"env_type": "tool", "tools": [unruly.act, unruly.Counter], **more})


def in_env(name, **more):
    return make_task(env_kwargs={"env_type": f"{unruly.__file__}:{name}", **more})


def test_a_frozen_tool_is_killed_with_its_children_and_leaves_nothing_behind(chat, tmp_path):
    freeze = tool_call("act", what="power", path=str(tmp_path / "pids"))
    count, stuck = tool_call("count"), tool_call("count", stuck=True)
    replies = [freeze, tool_call("act", what="script"), count, count, stuck, count, "done", stuck]
    tasks = [with_tools(tool_timeout=1, on_timeout="observe"), with_tools(tool_timeout=0.1)]
    (observed, failed), prompts = play(chat, replies, tasks, *IN_WORKERS, *IN_TURN)
    assert (observed.error, observed.reward, observed.metrics["tool_timeouts"]) == (None, 1, 2)
    assert "main=True notes=[]" in prompts[2]
    assert [part[0] for part in prompts[6].split("count=")[1:]] == ["1", "2", "1"]
    assert failed.termination == Termination.TIMEOUT and "count gave no answer within 0.1 s" in failed.error
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    wait_for(lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids))


def test_each_way_to_fail_is_named_and_spares_the_next_episode(chat):
    causes = {
        "grow": "MemoryError: the tool act used more memory than 0.3 GB",
        "crash": "The worker process of the tool act died (Killed)",
        "exit": "raised SystemExit(0)",
        "outage": "Refusal: refused: outage",
    }
    replies = [
        *(tool_call("act", what=what) for what in causes),
        tool_call("act", what="refuse"),
        tool_call("act", what="x"),
        "ok",
    ]
    tasks = [with_tools()] * 6
    episodes, prompts = play(
        chat, replies, tasks, *IN_WORKERS, *IN_TURN, "agent={process_memory_gb:0.3,policy_errors:[Refusal]}"
    )
    for episode, cause in zip(episodes, causes.values(), strict=False):
        assert cause in episode.error
    assert "unruly.py" in episodes[3].traceback
    assert "Error: no x" in prompts[-1] and episodes[5].reward == 1
    assert episodes[4].termination == Termination.POLICY_ERROR


def test_environments_and_rewards_live_in_workers_and_a_frozen_one_fails_alone(chat):
    tasks = [make_task(name=name, env_kwargs=in_env("Ledger")["env_kwargs"]) for name in "abc"]
    tasks += [make_task(text, agent_name="single_step_agent") for text in ("freeze", "hello")]
    frozen = str(random.Random("/b:0/flow").random())

    def policy(prompt):
        return "power" if frozen in prompt or "freeze" in prompt else "fine"

    limits = "agent={process_timeout:2,max_processes:2,max_concurrency:8}"
    (a, b, c, unscored, scored), prompts = play(chat, policy, tasks, *IN_WORKERS, *IN_TURN, limits)
    assert [step.reward for step in a.steps + c.steps] == [1, 2, 1, 2]
    assert os.getpid() not in (a.metrics["pid"], scored.metrics["pid"])
    assert any(chat.write_call("count", {}) in prompt and "Count." in prompt for prompt in prompts)
    assert "Ledger.step gave no answer within 2 s" in b.error and "compute_score gave no" in unscored.error
    assert b.termination == unscored.termination == Termination.TIMEOUT


def test_a_subclass_of_tool_env_keeps_its_state_when_a_tool_is_killed(chat):
    replies = [tool_call("note"), tool_call("act", what="power"), tool_call("note"), "done"]
    task = in_env("Workshop", tool_timeout=0.5, on_timeout="observe")
    (episode,), _ = play(chat, replies, [task], *IN_WORKERS, *IN_TURN)
    assert (episode.error, episode.metrics["noted"], episode.metrics["tool_timeouts"]) == (None, 2, 1)


@pytest.mark.parametrize(("name", "reward"), [("reward_steps", 1.25), ("MainThreadJudge", 1.0)])
def test_evaluators_work_in_workers(chat, name, reward):
    (episode,), _ = play(chat, ["hi"], [make_task()], *IN_WORKERS, f"agent.evaluator={unruly.__file__}:{name}")
    assert episode.steps[0].reward == reward and episode.metrics.get("pid") != os.getpid()


def test_a_worker_that_is_large_from_the_start_is_kept(chat, tmp_path):
    source = "import os\nMODEL = b'x' * 300_000_000\ndef compute_score(**row):\n    return os.getpid()\n"
    (tmp_path / "large.py").write_text(source)
    settings = f"custom_reward_function.path={tmp_path}/large.py", "agent={process_memory_gb:0.6,max_concurrency:1}"
    (first, second), _ = play(chat, ["a", "b"], [make_task(name=name) for name in "ab"], *IN_WORKERS, *settings)
    assert first.reward == second.reward > 0


def test_a_thread_that_a_module_starts_on_import_runs_in_the_worker(chat, tmp_path):
    (tmp_path / "pooled.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1)\npool.submit(int).result()\n"
        "def compute_score(**row):\n    return pool.submit(float, 3).result(30)\n"
    )
    (episode,), _ = play(chat, ["hi"], [make_task()], *IN_WORKERS, f"custom_reward_function.path={tmp_path}/pooled.py")
    assert (episode.error, episode.reward) == (None, 3)


def test_a_fork_of_a_process_that_has_used_workers_starts_its_own(tiny_model):
    program = f"""if True:
        import os, signal
        from agent_r1.chat.loading import load_chat_format
        from tests.helpers.support import make_task, play

        chat = load_chat_format({str(tiny_model)!r})
        settings = "agent.isolation=process", "custom_reward_function={{path:tests.helpers.agents,name:echo}}"
        play(chat, ["a"], [make_task(truth=0.25)], *settings)
        if not os.fork():
            signal.alarm(120)
            print(play(chat, ["a"], [make_task(truth=0.5)], *settings)[0][0].reward, flush=True)
            os._exit(0)
        os.wait()
    """
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split() == ["0.5"], result.stderr
