"""The examples with a judge and a simulated user, whose other model is a loopback endpoint."""

import json
from itertools import count

import pytest

from agent_r1.cli import main
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import ROOT, expand, read_metrics, read_rollouts


@pytest.fixture
def train(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    small = [f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path}/run", "data.max_response_length=8"]
    small += ["rollout.n=3", "trainer={total_training_steps:1,val_before_train:false,test_freq:-1}"]
    return lambda name, *more: main(["train", "--conf", f"examples/open_ended/{name}.yaml", *expand([*small, *more])])


def judged_at(endpoint, monkeypatch):
    monkeypatch.setenv("JUDGE_URL", endpoint.url)
    monkeypatch.setenv("JUDGE_MODEL", "judge")


def test_the_reward_is_the_share_of_the_rubric_that_is_met(train, tmp_path, monkeypatch):
    def judge(request):
        asked = json.loads(request["messages"][1]["content"])
        return json.dumps({"helps": True, "true": len(asked["request"]) % 2 == 0, "plain": False})

    with chat_endpoint(judge) as endpoint:
        judged_at(endpoint, monkeypatch)
        assert train("rubric_judge") == 0
    for row in read_rollouts(tmp_path / "run", "train_000001"):
        request = row["prompt_text"].rpartition("user\n")[2].partition("<|im_end|>")[0]
        assert row["reward"] == pytest.approx((2 - len(request) % 2) / 3)
    assert read_metrics(tmp_path / "run")[1]["episode/helps"] == 1


@pytest.mark.parametrize("answer", [400, "Quite good.", '{"helps": "yes", "true": true, "plain": true}'])
def test_a_judge_that_fails_gives_no_reward(train, answer, tmp_path, monkeypatch, capsys):
    with chat_endpoint(lambda request: answer) as endpoint:
        judged_at(endpoint, monkeypatch)
        assert train("rubric_judge") == 1
    assert "12 of 12 episodes failed" in capsys.readouterr().err and not list(tmp_path.glob("run/rollouts/*"))


def test_only_the_clerk_is_trained_and_never_sees_the_wish(train, tmp_path):
    turns = count()
    with chat_endpoint(lambda request: "DEAL." if next(turns) % 4 == 3 else "Go on.") as endpoint:
        assert train("simulated_user", f"agent.roles.customer.base_url={endpoint.url}") == 0
    rows = read_rollouts(tmp_path / "run", "train_000001")
    clerk = [row for row in rows if row["by_policy"]]
    assert len(clerk) == len(endpoint.requests) == len(rows) / 2
    assert sum(row["reward"] for row in clerk) == len(endpoint.requests) // 4
    wishes = [json.loads(line)["wish"] for line in (ROOT / "examples/open_ended/customers.jsonl").open()]
    assert not any(wish in row["prompt_text"] for row in clerk for wish in wishes)
    assert all(any(wish in each["messages"][0]["content"] for wish in wishes) for each in endpoint.requests)
