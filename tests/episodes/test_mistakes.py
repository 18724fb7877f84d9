"""The policy's own mistakes are trained on and counted. Outages are neither a reward nor hidden."""

import json

import openai
import pytest

from agent_r1 import Action, AgentEnv, Observation
from agent_r1.episodes.mistakes import advice
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.report import Report
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.services.http import ServiceError
from agent_r1.trainer.metrics import rollout_metrics, validation_metrics
from agent_r1.viewer.comparison import Validation
from agent_r1.viewer.files import RunFiles
from agent_r1.viewer.trajectories import TrajectoryIndex
from tests.helpers.support import make_task, play, play_flow

NAMED = "agent.policy_errors=[json.JSONDecodeError]", "agent.policy_error_reward=-0.5"


class FrameworkError(Exception):
    pass


def ask(config, text):
    with openai.OpenAI(base_url=config.base_url, api_key="any") as client:
        reply = client.chat.completions.create(model="x", messages=[{"role": "user", "content": text}])
    return reply.choices[0].message.content


def parses(task, config):
    json.loads(ask(config, task.instruction))


def test_accuracy_counts_every_attempt(chat):
    def agent(task, config):
        if ask(config, task.instruction) == "long":
            try:
                ask(config, "z" * 2000)
            except openai.BadRequestError:
                raise FrameworkError("the model failed") from None
        elif task.instruction == "crash":
            raise KeyError("a bug")

    kinds = ["good"] * 4 + ["poor"] * 3 + ["long"] * 2 + ["crash"]
    tasks = [make_task(kind, name=str(number)) for number, kind in enumerate(kinds)]
    episodes, _ = play_flow(
        chat,
        lambda prompt: next(kind for kind in kinds if kind in prompt),
        agent,
        judged_by=lambda task, episode: float(task.instruction == "good"),
        tasks=tasks,
    )
    outgrown = [(each.termination, each.error, len(each.steps), each.reward) for each in episodes[7:9]]
    assert outgrown == [("prompt_too_long", None, 1, 0)] * 2
    validated, report = validation_metrics(episodes, 1), Report.of(episodes)
    assert validated["val-core/default/acc/mean@1"] == rollout_metrics(episodes)["reward/acc"] == report.accuracy == 0.4
    assert validated["val-aux/errors"] == report.errors == 1 and report.tasks == 10
    assert validated["val-aux/default/reward/mean@1"] == pytest.approx(4 / 9)


def test_a_failure_after_a_reply_points_to_the_setting_which_then_trains_it(chat):
    (failed,), _ = play_flow(chat, ["not json"], parses)
    assert not failed.steps and "policy_errors=[JSONDecodeError]" in advice(failed)
    (episode,), _ = play_flow(chat, ["not json"], parses, *NAMED)
    assert (episode.error, episode.termination, episode.reward, episode.is_correct) == (
        None,
        "policy_error",
        -0.5,
        False,
    )
    assert [(step.model_response, step.reward, step.is_trained) for step in episode.steps] == [("not json", -0.5, True)]


def test_an_evaluator_may_raise_it_too_and_inside_a_group(chat):
    def grade(task, episode):
        raise ExceptionGroup("graders", [json.JSONDecodeError("bad", "", 0)])

    (episode,), _ = play_flow(chat, ["1"], parses, *NAMED, judged_by=grade)
    assert (episode.termination, episode.reward) == ("policy_error", -0.5)


class Strict(AgentEnv):
    def reset(self, **row):
        return Observation(text="a number", anchor="start")

    def step(self, action: Action):
        return Observation(text="another", anchor="later"), float(json.loads(action.text)), False, {}


def test_an_environments_steps_keep_their_rewards_and_anchors(chat):
    flow = "agent.default_agent_flow=agent_env_loop", f"agent.flow_args.env_type={__name__}:Strict"
    (episode,), _ = play(chat, ["0.25", "oops"], [make_task()], *flow, *NAMED)
    assert [(step.reward, step.anchor) for step in episode.steps] == [(0.25, "start"), (-0.5, "later")]
    assert episode.reward == -0.25


@pytest.mark.parametrize("outage", [ServiceError("down"), ConnectionRefusedError(), MemoryError()])
def test_an_outage_is_no_reward_whatever_is_named(chat, outage):
    def agent(task, config):
        ask(config, "hello")
        raise FrameworkError from outage

    (episode,), _ = play_flow(chat, ["x"], agent, "agent.policy_errors=[Exception]")
    assert episode.error and not episode.steps and not advice(episode)


@pytest.mark.parametrize("name", ["yaml.JSONDecodeError", "KeyError"])
def test_other_names_do_not_match(chat, name):
    assert play_flow(chat, ["x"], parses, f"agent.policy_errors=[{name}]")[0][0].error


def test_an_error_before_any_reply_is_not_the_policys(chat):
    (episode,), _ = play_flow(chat, [], lambda task, config: json.loads(""), *NAMED)
    assert episode.error and not advice(episode)


def test_the_viewer_counts_a_tasks_failed_attempts_too(chat, tmp_path):
    task = make_task()
    episodes, _ = play_flow(chat, ["1", "oops"], parses, "rollout.n=2", tasks=[task])
    write_rollouts(tmp_path / "rollouts/val_000003.parquet", episodes, chat)
    RunFolder(tmp_path).record_failures(3, episodes, validating=True)
    RunFolder(tmp_path).record_failures(3, episodes, validating=False)
    (shown,) = Validation(TrajectoryIndex(RunFiles(tmp_path, tmp_path)), 3).tasks().values()
    assert (shown["accuracy"], shown["attempts"]) == (0.5, [True, None])
