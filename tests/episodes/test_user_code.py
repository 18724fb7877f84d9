"""Every kind of user code sees the same task, and cannot spoil it or a setting for another episode."""

import asyncio
import copy
import threading
from dataclasses import dataclass, replace

import numpy as np
import pytest

from agent_r1 import AgentEnv, BaseTool, Observation, Task, ToolEnv, ToolResponse
from agent_r1.episodes.flows import FlowFactory
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.flow.copies import copy_settings, copy_task
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.trainer.metrics import rollout_metrics
from tests.episodes.test_mistakes import ask
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import ScriptedSampler, configure, make_task, play, read_rollouts, tool_call

LOOP = "agent.default_agent_flow=agent_env_loop"


@dataclass
class Box:
    items: list


def take(*lists):
    """1 if all were still whole."""
    return float(all(len(each) == 2 and each.pop() for each in lists))


def reward(data_source, solution_str, ground_truth, extra_info, own):
    return take(ground_truth, extra_info["nums"], extra_info["box"].items, own["list"])


def grade(task, episode):
    return take(task.ground_truth, episode.task["extra_info"]["nums"])


def rank(task, episodes):
    return [take(task.ground_truth, episodes[0].task["extra_info"]["nums"]) - 1] * len(episodes)


def flow(task, config, own):
    ask(config, "hello")
    assert take(task["extra_info"]["nums"], own["list"])


class Greedy(AgentEnv):
    def __init__(self, own, of_row):
        self.whole = take(own["list"], of_row)

    def reset(self, extra_info, **row):
        self.whole *= take(extra_info["nums"])
        return Observation(text="go")

    def step(self, action):
        return None, self.whole, True, {}


class Takes(BaseTool):
    name, description, parameters = "takes", "", {"type": "object"}

    async def execute(self, args, row, own):
        return ToolResponse("done"), take(row["extra_info"]["nums"], own["list"]) - 1, {}


REWARD = f"custom_reward_function={{path:{__name__},name:reward,reward_kwargs:{{own:{{list:[1,2]}}}}}}"
KINDS = {
    "reward function": [REWARD],
    "evaluator": [f"agent.evaluator={__name__}:grade"],
    "group reward": [REWARD, f"agent.group_reward={__name__}:rank"],
    "flow": [REWARD, f"agent.default_agent_flow={__name__}:flow", "agent.flow_args={own:{list:[1,2]}}"],
    "environment": [LOOP, f"agent.flow_args={{env_type:'{__name__}:Greedy',own:{{list:[1,2]}}}}"],
    "tool": [
        REWARD,
        LOOP,
        f"agent.flow_args={{env_type:tool,tools:['{__name__}:Takes'],tools_kwargs:{{own:{{list:[1,2]}}}}}}",
    ],
}


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("kind", KINDS)
def test_equal_replies_earn_the_same_whatever_user_code_changes(chat, kind, isolation):
    task = make_task(truth=[1, 2], extra_info={"nums": [1, 2], "box": Box([1, 2])})
    task.metadata["env_kwargs"] = {"of_row": [1, 2]} if kind == "environment" else {}
    original = copy.deepcopy(task)
    config = configure(*KINDS[kind], "rollout.n=3", f"agent.isolation={isolation}", "data.max_prompt_length=2000")
    FlowFactory(config.actor_rollout_ref.rollout.agent).check([task])
    runner = EpisodeRunner(config, chat, ScriptedSampler(chat, lambda p: "ok" if "done" in p else tool_call("takes")))
    episodes = asyncio.run(runner.run([task])) + asyncio.run(runner.run([task]))
    assert [each.error or each.reward for each in episodes] == [1] * 6 and task == original


def test_copies_keep_types_and_share_only_what_must_be_shared():
    lock, client, truth = threading.Lock(), threading.Event(), {"Paris", "Lutetia"}
    task = make_task(truth=truth, answer=truth, pair=(1, [2]), array=np.arange(2), lock=lock)
    own = copy_task(task)
    assert own.ground_truth == truth and own.ground_truth is own["answer"] is not truth and own["lock"] is lock
    own["pair"][1].clear()
    own["array"][:] = 7
    assert (task["pair"], task["array"].tolist()) == ((1, [2]), [0, 1])
    settings = {"client": client, "box": Box([1])}
    copied = copy_settings(settings)
    assert copied == settings and copied["box"].items is not settings["box"].items


def describe(task: Task) -> str:
    """Shows the task."""
    return repr(task)


class OwnToolEnv(ToolEnv):
    pass


@pytest.mark.parametrize(
    ("isolation", "env"), [("thread", "tool"), ("process", "tool"), ("process", f"{__name__}:OwnToolEnv")]
)
def test_a_tool_is_given_the_task_itself(chat, isolation, env):
    task = replace(make_task(truth={7}, name="rows:3", pair=(1, 2)), data_source="sums")
    tools = f"agent.flow_args={{env_type:'{env}',tools:['{__name__}:describe']}}"
    settings = LOOP, tools, f"agent.isolation={isolation}", "agent.max_steps=1", "data.max_prompt_length=2000"
    (episode,), _ = play(chat, [tool_call("describe")], [task], *settings)
    assert episode.steps[0].results == [repr(task)]


def serves_a_customer(task, config):
    customer = replace(config, base_url=config.url_for("customer"))
    ask(customer, ask(config, ask(customer, "Open the talk.")))


def is_the_policys(data_source, solution_str, ground_truth, extra_info):
    return float(solution_str == "Here you are.")


def test_another_endpoint_that_speaks_last_is_not_the_policy(chat, tmp_path):
    with chat_endpoint(lambda request: "Thanks. <think>") as customer:
        episodes, _ = play(
            chat,
            ["Here you are."],
            [make_task()],
            f"agent.default_agent_flow={__name__}:serves_a_customer",
            f"agent.roles.customer={{base_url:'{customer.url}',model:any}}",
            f"custom_reward_function={{path:{__name__},name:is_the_policys}}",
        )
    metrics, tokens = rollout_metrics(episodes), len(chat.encode("Here you are.")) + 1
    assert episodes[0].steps[-1].model_response == "Here you are."
    names = "reward/mean", "rollout/steps_per_episode", "response_length/mean", "response_length/ended_in_reasoning"
    assert [metrics[name] for name in names] == [1, 1, tokens, 0]
    write_rollouts(tmp_path / "rollouts/val.parquet", episodes, chat)
    rows = [(row["trajectory_name"], row["by_policy"]) for row in read_rollouts(tmp_path, "val")]
    assert rows == [("customer", False), ("customer", False), ("agent", True)]
