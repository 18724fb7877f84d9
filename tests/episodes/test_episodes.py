"""Flows, environments and the runner, with a scripted policy."""

import asyncio
import sys
import threading

import numpy as np
import pytest

from agent_r1 import AgentEnv, AgentFlowBase, AgentFlowOutput, AgentFlowStep, Observation, Termination, register_flow
from agent_r1.flow import env_loop
from tests.helpers.agents import CHATTER, ECHO_REWARD, Chatter
from tests.helpers.support import make_task, play


@register_flow("delegate")
class Delegate(AgentFlowBase):
    async def run(self, sampling_params, body, **row):
        return await body(self, sampling_params)


def run_flow(chat, replies, body, *overrides):
    (episode,), _ = play(
        chat, replies, [make_task(body=body, truth=0.25, agent_name="delegate")], *ECHO_REWARD, *overrides
    )
    return episode


def test_a_non_canonical_split_is_trained_and_continued_as_sampled(chat):
    split = [token for character in "<answer>" for token in chat.encode(character)]
    assert split != chat.encode("<answer>")
    (episode,), prompts = play(chat, [split, split], [make_task()], *CHATTER, "agent.flow_args.turns=2")
    first, second = episode.steps
    assert first.response_ids == second.response_ids == [*split, chat.tokenizer.eos_token_id]
    assert second.prompt_ids[: len(first.prompt_ids) + len(split) + 1] == first.prompt_ids + first.response_ids
    assert "<answer><|im_end|>\n<|im_start|>user\nand then" in prompts[1]


def test_the_environment_decides_the_next_prompt(chat):
    def third_prompt(history):
        return play(chat, ["one", "two", "three"], [make_task(env_kwargs={"history": history})], *CHATTER)[1][2]

    seen = {
        history: [word in third_prompt(history) for word in ("hello", "one", "two")]
        for history in ("append", "window", "rewrite")
    }
    assert seen == {"append": [True, True, True], "window": [False, False, True], "rewrite": [False, False, False]}


@pytest.mark.parametrize(
    ("overrides", "steps", "ending"),
    [
        ([], 3, Termination.ENV_DONE),
        (["agent.max_steps=2"], 2, Termination.MAX_STEPS),
        (["data.max_prompt_length=256", f"agent.flow_args.remark={'z' * 500}"], 1, Termination.PROMPT_TOO_LONG),
    ],
)
def test_every_episode_ends_with_a_reason_and_keeps_its_rewards(chat, overrides, steps, ending):
    (episode,), _ = play(chat, lambda prompt: [7], [make_task()], *CHATTER, *overrides)
    assert (len(episode.steps), episode.termination, episode.error) == (steps, ending, None)
    assert episode.reward == steps * 3 / 8
    assert episode.steps[0].anchor == "hello"


def test_a_cut_off_reply_is_scored_and_says_so(chat):
    (episode,), _ = play(chat, ["z" * 20], [make_task(truth=1)], *ECHO_REWARD, "data.max_response_length=4")
    assert (episode.termination, episode.reward, episode.is_correct) == (Termination.RESPONSE_TOO_LONG, 1, True)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (float("nan"), "reward nan"),
        (None, "reward None"),
        ("1", "reward '1'"),
        ({"score": float("inf")}, "reward inf"),
        ({"acc": 1}, "without 'score'"),
        (sys.exit, "SystemExit"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_reward_fails_its_episode_and_no_other(chat, result, message):
    tasks = [make_task(truth=result), make_task(truth={"score": 0.1, "acc": True, "f1": 0.5, "note": "text"})]
    (bad, good), _ = play(chat, lambda prompt: "reply", tasks, *ECHO_REWARD)
    assert message in bad.error and bad.termination == Termination.ERROR and not bad.steps
    assert (good.reward, good.is_correct, good.metrics["f1"]) == (0.1, True, 0.5)


def test_a_blocked_environment_holds_up_nobody(chat):
    others_done = threading.Event()

    class Waits(AgentEnv):
        def reset(self, slow, **row):
            self.slow = slow
            return Observation(text="go")

        def step(self, action):
            if self.slow:
                return None, float(others_done.wait(30)), True, {}
            others_done.set()
            return None, 1.0, True, {}

    tasks = [make_task(slow=True), make_task(slow=False)]
    globals()["Waits"] = Waits
    episodes, _ = play(chat, lambda prompt: "x", tasks, CHATTER[0], f"agent.flow_args.env_type={__name__}:Waits")
    assert [episode.reward for episode in episodes] == [1, 1]


def test_a_hanging_episode_times_out(chat):
    episode = run_flow(chat, [], lambda flow, params: asyncio.Event().wait(), "agent.episode_timeout=0.05")
    assert episode.termination == Termination.TIMEOUT and "episode_timeout" in episode.error


async def overflows(flow, params):
    await flow.generate("z" * 2000)


async def reports_an_error(flow, params):
    return AgentFlowOutput([await flow.generate("a")], termination="error")


async def leaks_a_cancellation(flow, params):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("body", "ending"), [(overflows, "prompt_too_long"), (reports_an_error, "error"), (leaks_a_cancellation, "error")]
)
def test_a_flow_that_does_not_finish_fails_and_is_not_given_a_reward(chat, body, ending):
    episode = run_flow(chat, ["x"], body)
    assert episode.error and episode.termination == ending and not episode.steps


class NeverCloses(Chatter):
    async def close(self):
        await asyncio.Event().wait()


def test_an_environment_that_does_not_close_does_not_hang_the_run(chat, monkeypatch):
    monkeypatch.setattr(env_loop, "CLOSE_SECONDS", 0.05)
    (episode,), _ = play(
        chat, lambda _: "x", [make_task()], CHATTER[0], f"agent.flow_args.env_type={__name__}:NeverCloses"
    )
    assert "did not close" in episode.error


def test_a_step_without_a_reward_goes_to_the_reward_function_and_unused_calls_are_counted(chat):
    async def body(flow, params):
        first, _, last = [await flow.generate(text, params) for text in "abc"]
        first.reward_score = 2
        return AgentFlowOutput([first, last], metrics={"depth": 2})

    episode = run_flow(chat, ["x", "y", "z"], body)
    assert [step.reward for step in episode.steps] == [2, 0.25]
    assert episode.metrics == {"depth": 2, "unused_calls": 1}


def test_re_encoded_text_is_refused(chat):
    async def body(flow, params):
        step = await flow.generate("question", params)
        return AgentFlowOutput([AgentFlowStep(step.prompt_ids, flow.tokenizer.encode(step.text))])

    split = [token for character in "user" for token in chat.encode(character)]
    assert "was not sampled" in run_flow(chat, [split], body).error


def test_several_replies_can_share_a_step_under_a_mask(chat):
    async def body(flow, params):
        first = await flow.generate([5, 6], params)
        second = await flow.generate([5, 6, *first.response_ids, 9, 9], params)
        return AgentFlowOutput([AgentFlowStep([5, 6], [*first.response_ids, 9, 9, *second.response_ids], mask)])

    mask = [1, 1, 0, 0, 1, 1]
    assert run_flow(chat, [[7], [8]], body).steps[0].logprobs == [-0.5, -0.5, 0, 0, -0.5, -0.5]
    mask = [1] * 6
    assert "Token 2" in run_flow(chat, [[7], [8]], body).error


def test_a_flow_cannot_change_the_sampling_distribution(chat):
    episode = run_flow(chat, ["x"], lambda flow, params: flow.generate("a", {**params, "temperature": 0.3}))
    assert "cannot set temperature" in episode.error


def test_flows_can_be_declared_in_a_yaml_file(chat, tmp_path):
    path = tmp_path / "flows.yaml"
    path.write_text(
        "- {name: talk, _target_: agent_r1.AgentEnvLoop, env_type: 'tests.helpers.agents:Chatter', max_steps: 2}"
    )
    (episode,), _ = play(
        chat, lambda prompt: "x", [make_task(agent_name="talk")], f"agent.agent_flow_config_path={path}"
    )
    assert (len(episode.steps), episode.termination) == (2, Termination.MAX_STEPS)


@pytest.mark.parametrize("limit", [4 / 2, np.int64(2)])
def test_any_whole_number_limits_a_reply(chat, limit):
    async def body(flow, params):
        return AgentFlowOutput([await flow.generate("a", {"max_tokens": limit})])

    assert run_flow(chat, ["xyzw"], body).steps[0].model_response == "xy"


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("a", {"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ("a", {"stop": [5]}, "Each stop string must be a text"),
        ([5, 10**6], {}, "ids must be from 0 to"),
        ([-1], {}, "ids must be from 0 to"),
    ],
)
def test_a_request_that_would_harm_the_sampler_fails_only_its_episode(chat, prompt, params, message):
    assert message in run_flow(chat, [], lambda flow, _: flow.generate(prompt, params)).error
