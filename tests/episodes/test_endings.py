"""No way of ending without an answer outranks an answer."""

import json

import numpy as np
import pytest

from agent_r1 import AgentEnv, AgentFlowBase, AgentFlowOutput, Observation, Workflow, WorkflowOutput
from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.services.http import ServiceError
from agent_r1.trainer.advantages import compute_advantages, training_steps
from tests.helpers.support import configure, make_task, play, tool_call

LOOP = "agent.default_agent_flow=agent_env_loop", "agent.max_steps=3", "agent.max_concurrency=1"
TOOLS = *LOOP, f"agent.flow_args={{env_type:tool,tools:['{__name__}:note']}}"
NAMED = "agent.policy_errors=[JSONDecodeError]"
CALL = tool_call("note", size=1)


def note(size: int) -> str:
    """Gives so many characters."""
    return json.loads("") if size < 0 else "z" * size


def plus_or_minus(data_source, solution_str, ground_truth, extra_info):
    return 1 if solution_str == "right" else -1


def kind_to_silence(data_source, solution_str, ground_truth, extra_info):
    return {"right": 1, "": 0.5}.get(solution_str, -2)


def needs_a_word(data_source, solution_str, ground_truth, extra_info):
    return -1 if solution_str.split()[-1] == "right" else -3


def zero_to_one(data_source, solution_str, ground_truth, extra_info):
    return {"right": 1, "wrong": 0.1}.get(solution_str, 0)


def is_down(data_source, solution_str, ground_truth, extra_info):
    raise ServiceError("the judge is down")


def scored_by(function):
    return f"custom_reward_function={{path:{__name__},name:{function.__name__}}}"


WITHOUT_ANSWER = {
    "max_steps": [CALL] * 3,
    "response_too_long": [CALL + "z" * 300],
    "prompt_too_long": [tool_call("note", size=5000)],
    "policy_error": [tool_call("note", size=-1)],
}
LIMITS = "data={max_prompt_length:2000,max_response_length:100}"


@pytest.mark.parametrize("ending", WITHOUT_ANSWER)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (plus_or_minus, [-1, -1, 1]),
        (kind_to_silence, [-2, -2, 1]),
        (needs_a_word, [-3, -3, -1]),
        (zero_to_one, [0, 0.1, 1]),
    ],
)
def test_an_episode_without_an_answer_earns_no_more_than_a_wrong_one(chat, ending, function, expected):
    replies = [*WITHOUT_ANSWER[ending], "wrong", "right"]
    episodes, _ = play(chat, replies, [make_task()], *TOOLS, LIMITS, NAMED, scored_by(function), "rollout.n=3")
    assert [each.termination for each in episodes] == [ending, "env_done", "env_done"]
    assert (
        [each.reward for each in episodes] == [sum(step.reward for step in each.steps) for each in episodes] == expected
    )


def test_before_any_answer_it_is_scored_as_an_empty_one(chat):
    (episode,), _ = play(chat, [CALL] * 3, [make_task()], *TOOLS, LIMITS, scored_by(plus_or_minus))
    assert [step.reward for step in episode.steps] == [0, 0, -1]
    (episode,), _ = play(chat, [CALL] * 3, [make_task()], *TOOLS, LIMITS, scored_by(is_down))
    assert "the judge is down" in episode.error


def test_a_reward_that_the_user_set_for_mistakes_wins(chat):
    settings = *TOOLS, LIMITS, NAMED, scored_by(plus_or_minus), "rollout.n=2", "agent.policy_error_reward=0"
    episodes, _ = play(chat, [*WITHOUT_ANSWER["policy_error"], "wrong"], [make_task()], *settings)
    assert [each.reward for each in episodes] == [0, -1]


class Paying(AgentEnv):
    """A reply is the step's reward, and whether it is the last."""

    def reset(self, **row):
        return Observation(text="go")

    def step(self, action):
        reward, done = json.loads(action.text)
        return Observation(text="on"), reward, bool(done), {}


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["[0,0]"] * 3 + ["[-1,1]"], [[0, 0, -1], [-1]]),
        (["[0.5,0]"] * 3 + ["[0,1]"], [[0.5] * 3, [0]]),
        (["[-1,0]"] * 3 + ["[-1,0]", "[-1,1]"], [[-1] * 3, [-1] * 2]),
        (["oops", "[-1,0]", "[-1,0]", "[-1,1]"], [[-3], [-1] * 3]),
    ],
)
def test_an_environments_step_rewards_stay_and_giving_up_saves_none_of_them(chat, replies, expected):
    settings = *LOOP, f"agent.flow_args.env_type={__name__}:Paying", NAMED, "rollout.n=2"
    episodes, _ = play(chat, replies, [make_task()], *settings)
    assert [[step.reward for step in each.steps] for each in episodes] == expected


class GivesUp(AgentFlowBase):
    async def run(self, sampling_params, raw_prompt, **row):
        step = await self.generate(raw_prompt)
        step.reward_score, done = json.loads(step.text)
        return AgentFlowOutput([step], termination=None if done else "max_steps")


class OneMove(Workflow):
    async def execute(self, workflow_task, tuner):
        client = tuner.as_raw_openai_sdk_client()
        reply = await client.chat.completions.create(model="x", messages=workflow_task.task.init_messages)
        await workflow_task.gym_env.step(reply.choices[0].message.content)
        return WorkflowOutput()


@pytest.mark.parametrize("flow", ["GivesUp", "OneMove"])
def test_other_kinds_of_flow(chat, flow):
    task = make_task(env_kwargs={"env_type": f"{__name__}:Paying"})
    settings = f"agent.default_agent_flow={__name__}:{flow}", "agent.max_concurrency=1", NAMED, "rollout.n=4"
    episodes, _ = play(chat, ["[0,0]", "oops", "[-4,1]", "[2,1]"], [task], *settings)
    assert [each.reward for each in episodes] == [-4, -4, -4, 2]


class UntrainedCritic:
    def score(self, rows):
        return [np.zeros(len(row.targets)) for row in rows]


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gigpo", "reinforce", "reinforce_plus_plus", "gae", "token_gae"])
def test_no_estimator_prefers_stalling_even_with_a_discount(chat, estimator):
    replies = [CALL] * 3 + ["wrong", "right"]
    episodes, _ = play(chat, replies, [make_task()], *TOOLS, LIMITS, scored_by(plus_or_minus), "rollout.n=3")
    config = configure("actor.use_kl_loss=false")
    config.algorithm.adv_estimator, config.algorithm.gamma = estimator, 0.9
    learners = type("Learners", (), {"critic": UntrainedCritic() if ESTIMATORS.get(estimator).critic else None})
    compute_advantages(training_steps(episodes), learners, config)
    stalled, wrong, right = ([step.advantage for step in each.steps] for each in episodes)
    assert stalled[0] <= wrong[0] + 1e-9 < right[0]
