"""The environment service, and the HTTP client under it."""

import asyncio
import threading
from collections import Counter

import pytest
from flask import Flask, request

from agent_r1 import AgentR1Error, cli
from agent_r1.data.task_split import load_tasks
from agent_r1.registry import load_module
from agent_r1.services import http
from agent_r1.services.http import ServiceClient, ServiceError
from tests.helpers.loopback import serve
from tests.helpers.support import ROOT, configure, expand, play, read_metrics, read_rollouts

EXAMPLE = ROOT / "examples/env_service"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture
def example():
    module = load_module(str(EXAMPLE / "server.py"))
    module.games.clear()
    return module


def reader(url):
    return ["task_reader.type=env_service", f"task_reader.env_service={{env_url:'{url}',env_type:guess}}"]


def play_first(chat, url, replies, *overrides):
    """The episode of the validation task whose secret is 5."""
    settings = [*reader(url), *overrides]
    episodes, prompts = play(chat, replies, load_tasks(configure(*settings), print)[1][:1], *settings)
    return episodes[0], prompts


def test_a_tiny_model_trains_against_the_example(example, tiny_model, tmp_path):
    small = [f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path}", "trainer.total_training_steps=1"]
    with serve(example.app) as url:
        overrides = expand([*small, f"task_reader.env_service.env_url='{url}'", "rollout.n=4", "agent.max_steps=2"])
        assert cli.main(["train", "--conf", str(EXAMPLE / "guess.yaml"), *overrides]) == 0
    last = read_metrics(tmp_path)[-1]
    assert last["rollout/errors"] == 0 and last["actor/grad_norm"] > 0 and "val-core/guess/acc/mean@1" in last
    rows = read_rollouts(tmp_path, "train_000001")
    assert len({row["task_id"] for row in rows}) == 4 and "Guess my number" in rows[0]["prompt_text"]
    assert example.games == {}


def test_the_reward_is_the_evaluation_also_when_the_steps_run_out(example, chat):
    with serve(example.app) as url:
        won, prompts = play_first(chat, url, ["9", "5"])
        unfinished, _ = play_first(chat, url, ["9", "6"], "agent.max_steps=2")
    assert ([step.reward for step in won.steps], won.termination, won.is_correct) == ([0, 1], "env_done", True)
    assert "Guess my number" in prompts[1] and "It is below 9." in prompts[1] and won.metrics["guesses"] == 2
    assert (unfinished.reward, unfinished.termination, example.games) == (0.25, "max_steps", {})


def test_an_episode_that_is_cut_short_is_still_evaluated(example, chat):
    with serve(example.app) as url:
        by_workflow, _ = play_first(chat, url, ["hint", "6"], "agent.default_agent_flow=tests.helpers.agents:Chatty")
        limit = len(play_first(chat, url, ["5"])[0].steps[0].prompt_ids)
        overgrown, _ = play_first(chat, url, ["6"], f"data.max_prompt_length={limit}")
    assert (by_workflow.reward, overgrown.reward, overgrown.termination) == (0.25, 0.25, "prompt_too_long")


def test_a_named_workflow_wins_and_gets_the_environment_through_the_row(example):
    with serve(example.app) as url:
        config = configure(*reader(url), "agent.default_agent_flow=mine:Workflow")
        train, val = load_tasks(config, print)
    agent = config.actor_rollout_ref.rollout.agent
    assert (agent.default_agent_flow, agent.flow_args) == ("mine:Workflow", {})
    assert (len(train), [task.id for task in val]) == (16, ["5", "10", "15", "20"])
    assert train[0].metadata["env_kwargs"]["env_type"] == "env_service" and "agent_name" not in train[0].metadata


def test_splits_that_the_service_lacks(example):
    with serve(example.app) as url:
        train, val = load_tasks(configure(*reader(url), "task_reader.env_service.validation_split=none"), print)
        assert (len(train), len(val)) == (15, 1)
        for override, message in {"training_split=x": "has no tasks", "env_type=x": "400.*only env_type"}.items():
            with pytest.raises(AgentR1Error, match=message):
                load_tasks(configure(*reader(url), f"task_reader.env_service.{override}"), print)


def test_an_unreachable_service_is_an_error_and_never_a_reward(example, chat):
    with serve(example.app) as url:
        tasks = load_tasks(configure(*reader(url)), print)[1]
    (episode,), _ = play(chat, ["5"], tasks[:1], *reader(url))
    assert f"Cannot reach {url}/create" in episode.error and not episode.trajectories
    with pytest.raises(AgentR1Error, match="Start the service"):
        load_tasks(configure(*reader(url)), print)


@pytest.mark.parametrize(
    ("route", "reply", "message"),
    [
        ("evaluate", ("broken", 500), "status 500: broken"),
        ("evaluate", {"data": None}, "does not follow the protocol"),
        ("evaluate", {"data": float("nan")}, "finite number"),
        ("evaluate", {"success": False, "data": 0}, "gave no result"),
        ("step", {"data": {"state": "go on"}}, "data.is_terminated"),
        ("step", {"data": {"is_terminated": False}}, "no `state`"),
        ("create", "<html>", "not JSON"),
    ],
)
def test_a_bad_reply_fails_the_episode_and_the_instance_is_released(example, chat, monkeypatch, route, reply, message):
    calls = []
    monkeypatch.setitem(example.app.view_functions, route, lambda: calls.append(route) or reply)
    with serve(example.app) as url:
        episode, _ = play_first(chat, url, ["5"])
    assert message in episode.error and f"/{route}" in episode.error
    assert (calls, example.games) == ([route], {})


def test_only_what_is_safe_to_repeat_is_repeated(monkeypatch):
    app, calls, finished = Flask(__name__), Counter(), threading.Event()

    @app.post("/<int:status>")
    def fail_twice(status):
        calls[request.json] += 1
        return ("later", status) if calls[request.json] <= 2 else {"calls": calls[request.json]}

    @app.post("/hang")
    def hang():
        calls["hang"] += 1
        finished.wait()
        return {}

    with serve(app) as url:

        def post(route, body, timeout=60, **options):
            return asyncio.run(ServiceClient(url, timeout).post(route, body, **options))

        assert post("503", "safe", repeatable=True) == post("429", "turned away") == {"calls": 3}
        for route, body, repeatable in (("503", "unsafe", False), ("404", "hopeless", True)):
            with pytest.raises(ServiceError, match=f"status {route}: later"):
                post(route, body, repeatable=repeatable)
            assert calls[body] == 1
        with pytest.raises(ServiceError, match="no reply within 0.2 s"):
            post("hang", {}, timeout=0.2)
        finished.set()
        monkeypatch.setattr(http, "MAX_REPLY_BYTES", 3)
        with pytest.raises(ServiceError, match="Make it send less"):
            post("503", "safe")
    assert calls["hang"] <= 1
