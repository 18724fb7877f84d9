import shutil
import sys

import pytest

from agent_r1 import Trajectory, load_config, train
from tests.helpers.examples import SMALL, assert_trained_twice
from tests.helpers.support import ROOT, make_task, play, play_flow, read_rollouts, tool_call

FOLDER = ROOT / "examples/frameworks"
WITH_TOOLS = ["agents_sdk", "pydantic_ai", "langgraph", "anthropic"]
SETTINGS = f"custom_reward_function.path={FOLDER / 'stories.py'}", "data.max_prompt_length=3000"


def flow_of(library):
    return f"{FOLDER}/with_{library}.py:agent"


@pytest.fixture
def trained(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = SMALL | {"model.path": tiny_model, "trainer.default_local_dir": tmp_path / "run"}
    return lambda more: train(load_config(settings | more, FOLDER / "stories.yaml"))


@pytest.mark.parametrize("library", [*WITH_TOOLS, "dspy"])
def test_each_library_trains_for_two_iterations(library, trained, tiny_model):
    assert_trained_twice(trained({"agent.default_agent_flow": flow_of(library)}), tiny_model)


def test_a_node_program_trains_for_two_iterations(trained, tiny_model, monkeypatch):
    if not shutil.which("npm"):
        pytest.skip("Node.js is not installed")
    monkeypatch.setenv("NODE_PATH", f"{sys.prefix}/node_modules")
    run = trained({"agent.default_agent_flow": "command", "agent.flow_args.command": f"node {FOLDER}/with_node.cjs"})
    assert_trained_twice(run, tiny_model)
    assert all("How many" in row["prompt_text"] for row in read_rollouts(run, "train_000001"))


@pytest.mark.parametrize("library", WITH_TOOLS)
def test_a_call_is_run_and_the_next_step_keeps_its_tokens(library, chat):
    replies = [tool_call("calculate", expression="31*29"), "It is 899."]
    flow = f"agent.default_agent_flow='{flow_of(library)}'"
    (episode,), prompts = play(chat, replies, [make_task(truth=899)], flow, *SETTINGS)
    assert (episode.error, episode.reward) == (None, 1) and "<tool_response>\n899\n" in prompts[1]
    first, second = episode.steps
    so_far = first.prompt_ids + first.response_ids
    assert second.prompt_ids[: len(so_far)] == so_far


def test_dspy_samples_every_rollout_of_a_task_that_it_has_seen(chat):
    flow = f"agent.default_agent_flow='{flow_of('dspy')}'"
    for answers in ([1, 899], [899, 3]):
        replies = [f"<answer>\n{answer}\n</answer>" for answer in answers]
        one_by_one = "rollout.n=2", "agent.max_concurrency=1"
        episodes, _ = play(chat, replies, [make_task(truth=899)], flow, *SETTINGS, *one_by_one)
        assert [each.error or each.reward for each in episodes] == [answer == 899 for answer in answers]


def test_the_agents_sdk_gets_its_output_type(chat):
    from agents import Agent, OpenAIProvider, RunConfig, Runner
    from pydantic import BaseModel

    class Total(BaseModel):
        total: int

    async def flow(task, config):
        settings = RunConfig(model_provider=OpenAIProvider(base_url=config.base_url, api_key="none"))
        result = await Runner.run(Agent(name="Adder", output_type=Total), task.instruction, run_config=settings)
        return Trajectory(reward=result.final_output.total)

    episodes, _ = play_flow(
        chat, ['{"total": 7}', "seven"], flow, "rollout.n=2", "agent.max_concurrency=1", SETTINGS[1]
    )
    assert [(each.steps[-1].reward, each.termination) for each in episodes] == [(7, "stop"), (0, "policy_error")]
