"""@rollout flows, evaluators, roles, workflows and judges."""

import asyncio
import math
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
from transformers import AutoModelForCausalLM

from agent_r1 import (
    AgentEnv,
    Episode,
    EvalOutput,
    Judge,
    Observation,
    Signal,
    Step,
    Task,
    Trajectory,
    evaluator,
    load_config,
    rollout,
    train,
)
from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.errors import FatalError
from agent_r1.flow.evaluators import EVALUATORS
from agent_r1.trainer.advantages import _trajectories, training_steps
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers.agents import ask
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import (
    ALGORITHMS,
    ROOT,
    ScriptedSampler,
    configure,
    expand,
    make_task,
    play,
    play_flow,
    read_metrics,
    read_rollouts,
    registered,
    tool_call,
)
from tests.helpers.tiny import assert_sampled_by


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_existing_agent_trains_on_exact_tokens(tiny_run, tiny_model, algorithm, capsys):
    flow = "agent.default_agent_flow=tests.helpers.agents:existing_agent"
    small = ["data.train_batch_size=2", "rollout.n=3", "trainer={total_training_steps:1,val_before_train:false}"]
    folder = train(configure(*tiny_run, f"algorithm={algorithm}", flow, *small, "trainer.test_freq=-1"))
    rows = read_rollouts(folder, "train_000001")
    assert [row["step_index"] for row in rows] == [0, 1] * 6 and {row["anchor"] for row in rows[1::2]} == {"Sure?"}
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(tiny_model), rows)
    assert read_metrics(folder)[1]["actor/grad_norm"] > 0
    assert capsys.readouterr().out.count("asks for its own temperature") == 1


def test_each_reward_sits_on_its_own_tokens_and_an_extra_call_is_reported(chat):
    class InReverse(ScriptedSampler):
        second_done = asyncio.Event()

        async def sample(self, prompt, params):
            if "first" in self.chat.decode(prompt.array):
                await self.second_done.wait()
            return await super().sample(prompt, params)

    async def flow(task, config):
        client = config.async_client()
        first = asyncio.create_task(ask(client, "first"))
        await ask(client, "undeclared")
        second = await ask(client, "second")
        await ask(client, "release")
        steps = [Step(id=(await first).id, anchor="mine"), Step(id=second.id, reward=0.5)]
        return Episode(trajectories=[Trajectory(name="solver", steps=[s], reward=n) for n, s in enumerate(steps, 1)])

    def policy(prompt):
        if "release" in prompt:
            InReverse.second_done.set()
        return prompt.split("\n")[1].split("<")[0]

    (episode,), _ = play_flow(chat, InReverse(chat, policy), flow)
    found = [(chat.reply_text(step.response_ids), step.reward, step.anchor) for step in episode.steps]
    assert found == [("first", 1, "mine"), ("second", 2.5, "second")] and episode.metrics["unused_calls"] == 2


@pytest.mark.parametrize(
    ("result", "reward", "correct"),
    [(True, 1, True), (0.1, 0.1, False), (np.float32(2), 2, None), ((0.3, True), 0.3, True), ((1, 0), 1, False)],
)
def test_what_an_evaluator_may_return(chat, result, reward, correct):
    async def flow(task, config):
        await ask(config.async_client(), "hi")

    (episode,), _ = play_flow(chat, ["ok"], flow, judged_by=lambda task, episode: result)
    assert (episode.reward, episode.steps[0].reward, episode.is_correct) == (reward, reward, correct)


def test_an_evaluator_sees_the_replies_and_may_reward_each_trajectory(chat):
    async def flow(task, config):
        for name in ("writer", "critic", "critic"):
            await ask(config.async_client(name), name)

    @evaluator
    async def judge(task, episode):
        episode.trajectories[1].reward = len(episode.trajectories[1].steps[0].model_response)
        return EvalOutput(0.5, signals=[Signal("truth", task.ground_truth)])

    (episode,), _ = play_flow(chat, ["a", "bb", "ccc"], flow, judged_by=judge, tasks=[make_task(truth=7)])
    assert [(each.name, each.total_reward) for each in episode.trajectories] == [
        *(("writer", 0.5), ("critic", 2), ("critic", 0.5))
    ]
    assert (episode.reward, episode.metrics["truth"]) == (0.5, 7)


def test_an_evaluator_also_serves_flows_that_call_generate(chat):
    judge = registered(EVALUATORS, lambda task, episode: episode.steps[0].model_response == "yes")
    episodes, _ = play(chat, ["yes", "no"], [make_task()], "rollout.n=2", f"agent.evaluator={judge}")
    assert [(episode.steps[0].reward, episode.is_correct) for episode in episodes] == [(1, True), (0, False)]


@pytest.mark.parametrize(
    ("returns", "judged", "message"),
    [
        (lambda response: "text", 1, "must return an Episode, a Trajectory or nothing"),
        (lambda response: Trajectory(steps=[Step()]), 1, "Step(id=response.id"),
        (lambda response: Trajectory(steps=[Step(id=response.id)] * 2), 1, "is in two steps"),
        (lambda response: Episode(trajectories=[Trajectory(name=n) for n in "ab"]), 1, "does not say which calls"),
        (lambda response: Trajectory(reward=math.nan), 1, "must be a finite number"),
        (lambda response: Episode(termination="error"), 1, "gave the ending 'error'"),
        (lambda response: exit(), 1, "SystemExit"),
        (lambda response: None, math.nan, "must be a finite number"),
        (lambda response: None, None, "The evaluator gave the reward None"),
        (lambda response: None, (1, "no"), "must be true or false"),
    ],
)
def test_a_faulty_flow_or_evaluator_fails_its_episode(chat, returns, judged, message):
    async def flow(task, config):
        return returns(await ask(config.async_client(), "hi"))

    (episode,), _ = play_flow(chat, ["ok"], flow, judged_by=lambda task, episode: judged)
    assert message in episode.error and not episode.steps


def test_a_flow_that_never_calls_or_never_ends_fails(chat):
    async def endless(task, config):
        await asyncio.Future()

    assert "config.base_url" in play_flow(chat, [], lambda task, config: None)[0][0].error
    assert play_flow(chat, [], endless, "agent.episode_timeout=0.05")[0][0].termination == "timeout"


def test_a_role_may_be_untrained_or_served_elsewhere(chat, monkeypatch):
    async def flow(task, config):
        for name in ("solver", "critic", "oracle"):
            await ask(config.async_client(name), name)

    monkeypatch.setenv("ORACLE_KEY", "secret")
    with chat_endpoint(lambda request: "from afar") as endpoint:
        oracle = f"agent.roles.oracle={{base_url:'{endpoint.url}',model:big,api_key_env:ORACLE_KEY}}"
        (episode,), prompts = play_flow(chat, ["a", "b"], flow, "agent.roles.critic.train=false", oracle)
        assert (endpoint.requests[0]["model"], endpoint.keys) == ("big", ["Bearer secret"])
    assert [step.model_response for step in episode.steps] == ["a", "from afar", "b"] and len(prompts) == 2
    assert [item.trajectory_name for item in training_steps([episode])] == ["solver"]


def test_a_mistyped_role_stops_the_run_before_the_policy_is_trained_in_its_place(chat):
    async def flow(task, config):
        await ask(config.async_client("customer"), "hi")

    with pytest.raises(FatalError, match="names 'costumer', but the flow has a role 'customer'"):
        play_flow(chat, ["a"], flow, "agent.roles.costumer.train=false")
    assert play_flow(chat, ["a"], flow, "agent.roles.judge.train=false")[0][0].error is None


def test_a_dead_endpoint_is_an_error_and_so_is_a_role_that_bypasses_its_endpoint(chat):
    async def careless(task, config):
        await ask(config.async_client(), "hi")
        with pytest.raises(openai.InternalServerError):
            await ask(config.async_client("oracle"), "hi")

    async def bypassing(task, config):
        return Trajectory(name="oracle", steps=[Step(id=(await ask(config.async_client(), "hi")).id)])

    with chat_endpoint(lambda request: 503) as endpoint:
        oracle = f"agent.roles.oracle={{base_url:'{endpoint.url}',model:big}}"
        assert "503" in play_flow(chat, ["ok"], careless, oracle)[0][0].error
        assert "config.url_for('oracle')" in play_flow(chat, ["ok"], bypassing, oracle)[0][0].error


def test_the_last_reply_and_the_flows_name_hold_across_urls_and_closed_clients(chat):
    @rollout(name="writer")
    async def flow(task, config):
        for name in (None, "critic", None):
            async with config.async_client(name) as client:
                await ask(client, "hi")
        return Trajectory(reward=3)

    def judge(task, episode):
        return episode.steps[-1].model_response == task["wanted"]

    (episode,), _ = play_flow(chat, ["140", "redo", "144"], flow, judged_by=judge, tasks=[make_task(wanted="144")])
    assert [(each.name, each.total_reward) for each in episode.trajectories] == [("critic", 1), ("writer", 3)]


def test_a_flow_that_limits_its_own_concurrency_does_not_wait_for_the_cache_for_ever(chat):
    one_at_a_time = asyncio.Lock()

    async def flow(task, config):
        messages = []
        for _ in range(3):
            messages += [{"role": "user", "content": "more"}]
            async with one_at_a_time:
                reply = await config.async_client().chat.completions.create(model="x", messages=messages)
            messages += [reply.choices[0].message]

    sampler = ScriptedSampler(chat, lambda prompt: "ok")
    sampler.cache_tokens = 100
    episodes, _ = play_flow(chat, sampler, flow, "rollout.n=3", "agent.episode_timeout=60")
    assert [len(episode.steps) for episode in episodes] == [3] * 3


class Crashing(AgentEnv):
    def reset(self, **row):
        return Observation(text="go")

    def step(self, action):
        return None, 0.0, True, {"moves": 3, "termination": action.text}


def test_a_workflow_takes_its_environments_metrics_and_ending(chat):
    tasks = [make_task(env_kwargs={"env_type": "tests.episodes.test_flows:Crashing"})]
    settings = ["agent={default_agent_flow:'tests.helpers.agents:Chatty',max_concurrency:1}", "rollout.n=2"]
    (ended, failed), _ = play(chat, ["hint", "max_steps", "hint", "error"], tasks, *settings)
    assert (ended.termination, ended.metrics["moves"]) == ("max_steps", 3) and "the ending 'error'" in failed.error


def countdown_task():
    messages = [{"role": "user", "content": "Make 9"}]
    return Task("t", messages, "countdown", {"target": 9, "numbers": [1, 2, 3]}, {"target": 9, "nums": [1, 2, 3]})


def solver_judge(chat, verdict, tasks, *overrides):
    answers = iter(["<answer>1+2+3</answer>", "<answer>(1+2)\n*3</answer>"] * 100)

    def policy(prompt):
        right = next((line[0] for line in prompt.split("\n") if line.endswith(": (1+2) *3")), None)
        return f"<answer>{verdict or right}</answer>" if "Check these" in prompt else next(answers)

    settings = ["recipe=countdown", "recipe.mode=solver_judge", "recipe.prompt_style=reasoning", *overrides]
    return play(chat, policy, tasks, "data.max_prompt_length=1000", *settings)[0]


@pytest.mark.parametrize(("verdict", "accuracy"), [(None, 1), ("0", 0), ("-1", 0), ("3", 0), ("the second", 0)])
def test_the_judge_scores_only_by_naming_a_right_candidate(chat, verdict, accuracy):
    (episode,) = solver_judge(chat, verdict, [countdown_task()])
    rewards = {each.steps[0].action: each.total_reward for each in episode.trajectories if each.name == "solver"}
    assert rewards == {"1+2+3": 0, "(1+2) *3": 1}
    assert (episode.metrics["solver_acc"], episode.metrics["judge_acc"], episode.reward) == (0.5, accuracy, accuracy)


def test_groups_are_by_task_and_name(chat):
    tasks = [countdown_task(), replace(countdown_task(), id="u")]
    groups = Counter(
        each.group
        for each in _trajectories(training_steps(solver_judge(chat, "1", tasks, "rollout.n=4")), AlgorithmConfig())
    )
    assert list(groups.items()) == [
        (("t", "solver"), 8),
        (("t", "judge"), 4),
        (("u", "solver"), 8),
        (("u", "judge"), 4),
    ]


def test_solver_judge_trains_with_lora_and_draws_the_same_samples_again(tiny_run, tmp_path):
    common = [*tiny_run, "recipe.mode=solver_judge", "model.lora_rank=2", "agent.flow_args.solvers=3"]
    common.append("data.max_prompt_length=1000")
    folders = [train(configure(*common, f"trainer.default_local_dir={tmp_path / name}")) for name in "ab"]
    first, second = (read_rollouts(folder, "train_000001") for folder in folders)
    assert [row["trajectory_name"] for row in first] == (["solver"] * 3 + ["judge"] * 4) * 12
    assert [row["response_ids"] for row in first] == [row["response_ids"] for row in second]
    assert {"episode/solver_acc", "val-aux/countdown/judge_acc/mean@1"} <= read_metrics(folders[0])[2].keys()


class Counting(AgentEnv):
    closed = 0

    def reset(self, **row):
        return Observation(text="count")

    def step(self, action):
        return Observation(text="more"), len(action.text), True, {}

    async def close(self):
        Counting.closed += 1


class Strict(Judge):
    def compute_reward(self, workflow_task, workflow_output):
        said = workflow_output.metadata["said"]
        return self.config.trainer.seed + len(said), said == workflow_task.task.metadata["wanted"]


@pytest.mark.parametrize(
    ("extra", "columns", "reward", "correct"),
    [
        (["task_judge.judge_protocol='tests.episodes.test_flows->Strict'"], {"wanted": "abc"}, 13, True),
        (["task_judge.judge_protocol=tests.episodes.test_flows:Strict", "agent.flow_args.reward=5"], {}, 5, False),
        ([], {"env_kwargs": {"env_type": "tests.episodes.test_flows:Counting"}}, 3, False),
    ],
)
def test_a_workflow_is_rewarded_by_its_judge_itself_or_its_environment(chat, extra, columns, reward, correct):
    closed = Counting.closed
    settings = ["agent.default_agent_flow='tests.helpers.agents->Chatty'", "trainer.seed=10", *extra]
    (episode,), prompts = play(chat, ["hint", "abc"], [make_task(**columns)], *settings)
    assert (episode.error, episode.reward, episode.is_correct, episode.metrics["words"]) == (None, reward, correct, 1)
    assert [item.step.model_response for item in training_steps([episode])] == ["abc"]
    assert ("count" in prompts[1]) == ("env_kwargs" in columns) == (Counting.closed > closed)


AGENTSCOPE = [
    "agent.default_agent_flow=recipes.countdown.agentscope_workflow:CountdownWorkflow",
    "agent.evaluator=recipes.countdown.agentscope_workflow:CountdownJudge",
    "data.max_prompt_length=4000",
]


def test_the_real_agentscope_agent_calls_its_tool_and_is_judged(chat):
    replies = [tool_call("calculate", expression="1+2+3"), tool_call("calculate", expression="(1+2)*3")]
    (episode,), prompts = play(chat, [*replies, r"\boxed{(1+2)*3}"], [countdown_task()], *AGENTSCOPE)
    assert (episode.error, episode.reward, episode.is_correct) == (None, 1, True)
    assert [step.anchor.split("\n")[0] for step in episode.steps[1:]] == ["6", "9"]
    assert [step.reward for step in episode.steps] == [0, 0, 1] and prompts[1].startswith(prompts[0] + replies[0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.evaluator=solver_judge_cuontdown", "Did you mean 'solver_judge_countdown'"),
        ("agent.evaluator=json:loads", "must be a function of (task, episode)"),
        ("recipe.mode=solver_judge agent.flow_args.solver=3", "unexpected keyword argument 'solver'"),
        ("agent.default_agent_flow=json:JSONDecoder", "Workflow, or a @rollout function"),
        ("agent.roles.judge.trian=false", "roles.judge.trian"),
        ("agent.roles.judge={model:big,base_url:'http://:key@127.0.0.1/v1'}", "not in the URL"),
        ("agent.roles.judge.model=big", "both base_url and model"),
        ("agent.roles.judge={model:big,base_url:'http://me:key@127.0.0.1/v1'}", "not in the URL"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(tiny_run, override, message, capsys, monkeypatch):
    monkeypatch.setattr("agent_r1.backends.choice.opened", None)
    assert main(expand([*tiny_run, *override.split()])) == 1
    assert message in capsys.readouterr().err


def test_the_agentscope_script_trains_from_its_yaml(tiny_run, tiny_model, tmp_path):
    # A random model never answers, so the judge is one whose rewards vary.
    settings = [
        *tiny_run,
        "task_judge.judge_protocol=tests.helpers.agents:LengthJudge",
        "trainer.total_training_steps=1",
    ]
    script = ["bash", ROOT / "examples/countdown/run_agentscope.sh", *expand(settings)]
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(script, env=variables, cwd=ROOT, check=True, capture_output=True)
    rows, metrics = read_rollouts(tmp_path / "run", "train_000001"), read_metrics(tmp_path / "run")[1]
    assert metrics["rollout/errors"] == 0 and metrics["actor/grad_norm"] > 0 and "calculate" in rows[0]["prompt_text"]
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(tiny_model), rows)
    config = load_config(["profile=cpu"], conf=ROOT / "recipes/countdown/agentscope.yaml")
    assert config.actor_rollout_ref.rollout.agent.evaluator.endswith("->CountdownJudge")
