import asyncio
import gc
import os
import statistics
import sys
import weakref

import httpx
import pandas as pd
import pytest
from hydra import initialize

from agent_r1 import AgentEnvLoop, Task, ToolEnv, load_config, train
from agent_r1.flow.environment import ENVS
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers.support import configure, expand, make_task, play, play_flow, read_metrics, registered, tool_call


def by_length(data_source, solution_str, ground_truth, extra_info):
    return float(len(solution_str) % 2)


def look_up(who: str, task: Task) -> str:
    """Look a person up."""
    return task["people"][who]


def test_objects_and_a_data_frame_train_inside_a_running_loop_and_hydra(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, seen = [{"question": f"q{number}", "answer": number} for number in range(10)], []
    settings = {"profile": "cpu", "model.path": tiny_model, "rollout": {"n": 2}, "data.max_response_length": 3}
    settings |= {"data.train_batch_size": 2, "data.max_prompt_length": 1000}

    async def cell(tasks, steps):
        loop, more = asyncio.get_running_loop(), {"trainer.total_training_steps": steps}
        run = train(settings | more, tasks=tasks, reward=by_length, tools=[look_up], on_iteration=seen.append)
        assert asyncio.get_running_loop() is loop
        await asyncio.sleep(0)
        return run

    with initialize(version_base=None):
        run = asyncio.run(cell(pd.DataFrame(rows), 1))
    assert asyncio.run(cell(rows, 2)) == run and seen == read_metrics(run)[1:]
    assert [line["step"] for line in seen] == [1, 2] and "episode/tool_calls" in seen[0]


def test_a_reward_in_a_main_module_without_a_file(chat, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "compute_score", by_length, raising=False)
    assert play(chat, ["abc"], [make_task()], "custom_reward_function.path=__main__")[0][0].reward == 1


def test_a_tool_reads_its_task_and_the_model_does_not_see_that_parameter(chat):
    flow = "agent.default_agent_flow=agent_env_loop", f"agent.flow_args={{env_type:tool,tools:['{__name__}:look_up']}}"
    reward = f"custom_reward_function.path={__name__}", "custom_reward_function.name=by_length"
    task = make_task(people={"Ada": "thirty-six"})
    _, prompts = play(
        chat, [tool_call("look_up", who="Ada"), "ok"], [task], *flow, *reward, "data.max_prompt_length=2000"
    )
    assert "thirty-six" in prompts[1] and '"task"' not in prompts[0]


def test_short_keys_and_settings_of_ones_own(tmp_path):
    (tmp_path / "my.yaml").write_text("rollout: {n: 3}\nactor.optim.lr: 0.5\nagent.max_steps: 2\nalgorithm.args.k: 4\n")
    config = load_config(["profile=cpu", "actor_rollout_ref.rollout.n=5"], tmp_path / "my.yaml")
    own = config.actor_rollout_ref
    assert (own.rollout.n, own.actor.optim.lr, own.rollout.agent.max_steps, config.algorithm.args) == (
        5,
        0.5,
        2,
        {"k": 4},
    )
    assert configure("actor.policy_loss.args.beta=2").actor_rollout_ref.actor.policy_loss.args == {"beta": 2}


def test_a_sweep_resumes_and_ends_in_a_table(tiny_run, tmp_path, capsys):
    more = "actor.optim.lr=1e-3,1e-2", "trainer={total_training_steps:1,test_freq:-1,val_before_train:false}"
    assert main(["-m", *expand([*tiny_run, *more, "trainer.seed=0,1"])]) == 0
    table = capsys.readouterr().out.splitlines()[-2:]
    runs = sorted((tmp_path / "run").glob("actor.optim.lr=0.001,*"))
    rewards = [read_metrics(run)[-1]["reward/mean"] for run in runs]
    expected = [
        "actor.optim.lr=0.001",
        "reward/mean",
        "2",
        f"{statistics.mean(rewards):.3f}",
        f"{statistics.stdev(rewards):.3f}",
    ]
    assert table[0].split() == expected and len(list((tmp_path / "run").glob("*/run.json"))) == 4
    assert main(["-m", *expand([*tiny_run, *more, "trainer.seed=0,1"])]) == 0
    said = capsys.readouterr().out
    assert said.splitlines()[-2:] == table and said.count("already has its 1 steps") == 4


@pytest.mark.parametrize("swept", ["trainer.total_training_steps=1,2", "trainer.seed=range(2000)", "rollout.nn=1,2"])
def test_a_sweep_that_cannot_work_is_refused_before_it_trains(swept, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", "profile=cpu", swept]) == 1 and "Run 1" not in capsys.readouterr().out


def test_a_run_leaves_httpx_the_proxy_settings_and_the_import_system_as_it_found_them(tiny_run, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.org")
    monkeypatch.delenv("NO_PROXY", raising=False)
    sends = httpx.Client.send, httpx.AsyncClient.send
    run = train(configure(*tiny_run, "agent.default_agent_flow=tests.helpers.agents:existing_agent", "rollout.n=2"))
    assert read_metrics(run)[-1]["rollout/steps_per_episode"] == 2
    assert (httpx.Client.send, httpx.AsyncClient.send) == sends and "routing" not in sends[0].__code__.co_filename
    assert (os.environ["no_proxy"], os.environ.get("NO_PROXY")) == ("example.org", None)
    assert not [each for each in sys.meta_path if "recipe" in type(each).__name__.lower()]


def test_an_environment_whose_tools_are_its_methods_is_freed_with_its_episode(chat):
    made = []

    class Shop(ToolEnv):
        def __init__(self):
            made.append(weakref.ref(self))
            super().__init__([self.price])

        def price(self, item: str) -> int:
            return 3

    settings = f"agent.flow_args.env_type={registered(ENVS, Shop)}", "data.max_prompt_length=2000"
    (episode,), _ = play_flow(chat, [tool_call("price", item="tea"), "3"], AgentEnvLoop, *settings)
    gc.collect()
    assert episode.steps[0].results == ["3"] and [each() for each in made] == [None]
