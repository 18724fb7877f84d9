"""algorithm=sft, against the flow's own prompts and a cross-entropy in plain transformers."""

import json

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import AgentR1Error, cli, train
from agent_r1.chat.loading import load_chat_format
from agent_r1.viewer.app import create_app
from tests.helpers import tiny
from tests.helpers.doors import doors_task
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.formats import HERMES, family_format
from tests.helpers.support import configure, expand, make_task, play, read_metrics, read_rollouts, write_jsonl

TOOLS = [
    f"agent={{default_agent_flow:agent_env_loop,flow_args:{{env_type:tool,tools:['{__name__}:add']}}}}",
    "custom_reward_function.path=recipes.gsm8k.reward_fn",
    "data.max_prompt_length=3000",
]
ARGUMENTS = {"a": 2, "unit": "7"}
MESSAGES = [
    {"role": "user", "content": "hello"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "x", "function": {"name": "add", "arguments": json.dumps(ARGUMENTS)}}],
    },
    {"role": "tool", "tool_call_id": "x", "content": "the sum"},
    {"role": "assistant", "content": "#### 5"},
]
SHAREGPT = [
    {"from": "human", "value": "hello"},
    {"from": "function_call", "value": json.dumps({"name": "add", "arguments": ARGUMENTS})},
    {"from": "observation", "value": "the sum"},
    {"from": "GPT", "value": "#### 5"},
]


def add(a: int, unit: str) -> str:
    """Adds."""
    return "the sum"


def sum_player(task, recipe):
    return lambda messages: HERMES if len(messages) == 1 else "#### 5"


def door_player(task, recipe):
    return lambda messages: "left" if messages[-1]["content"].endswith("right") else "right"


@pytest.fixture
def sft(tiny_model, tmp_path):
    def run(source, *overrides, name="run"):
        quick = ["trainer={total_training_steps:1,val_before_train:false,test_freq:-1}", f"model.path={tiny_model}"]
        own = [f"data.train_files={source}", f"trainer.default_local_dir={tmp_path / name}"]
        return train(configure("algorithm=sft", *quick, *own, *overrides))

    return run


def ids_of(folder):
    return [(row["prompt_ids"], row["response_ids"]) for row in read_rollouts(folder, "train_000001")]


def ids_when_played(chat, replies):
    (episode,), _ = play(chat, replies, [make_task(truth="5")], *TOOLS)
    assert episode.is_correct and len(episode.steps) == 2
    return [(step.prompt_ids, step.response_ids) for step in episode.steps]


def test_only_replies_are_trained_as_plain_transformers_would(sft, tiny_model, tmp_path):
    source = write_jsonl(tmp_path / "shown.jsonl", [{"messages": MESSAGES}, {"messages": [MESSAGES[0], MESSAGES[3]]}])
    folder = sft(source, *TOOLS, "actor.optim={lr:1e-3,clip_grad:1e9,weight_decay:0}", "rollout.temperature=1.5")
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    loss = -torch.cat([tiny.plain_logprobs(plain, *pair) for pair in ids_of(folder)]).mean()
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in plain.parameters()]).norm()
    line = read_metrics(folder)[1]
    assert (line["actor/loss"], line["actor/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert sorted(row["response_text"] for row in read_rollouts(folder, "train_000001")) == ["#### 5", "#### 5", HERMES]
    assert line["tokens/policy"] < 0.6 * line["tokens/flat"]
    assert create_app([folder]).test_client().get("/").status_code == 200


@pytest.mark.parametrize("kind", ["messages", "sharegpt", "csv", "parquet", "demonstrator", "endpoint", "run"])
def test_every_kind_of_demonstration_has_the_flows_prompts(sft, chat, tmp_path, kind):
    source, more = write_jsonl(tmp_path / "tasks.jsonl", [{"question": "hello", "answer": "5"}]), []
    if kind in ("messages", "sharegpt"):
        write_jsonl(source, [{"messages": MESSAGES} if kind == "messages" else {"Conversations": SHAREGPT}])
    elif kind == "csv":
        pd.DataFrame({"Messages": [json.dumps(MESSAGES)]}).to_csv(source := tmp_path / "shown.csv", index=False)
    elif kind == "parquet":
        pd.DataFrame({"messages": [MESSAGES]}).to_parquet(source := tmp_path / "shown.parquet")
    elif kind == "endpoint":
        with chat_endpoint(lambda request: HERMES if len(request["messages"]) == 2 else "#### 5") as seen:
            arguments = [source, "--base-url", seen.url, "--model", "big", "--output", tmp_path / "eval"]
            assert cli.main(["eval", *map(str, arguments), *expand(TOOLS)]) == 0
        source = tmp_path / "eval"
    else:
        more = [f"data.demonstrator={__name__}:sum_player"]
        source = sft(source, *TOOLS, *more, name="first") if kind == "run" else source
    assert ids_of(sft(source, *TOOLS, *more)) == ids_when_played(chat, [HERMES, "#### 5"])


def test_a_batch_of_failed_demonstrations_gives_way_to_the_next(sft, chat, tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in [("a", "6"), ("b", "7"), ("hello", "5")]]
    settings = [*TOOLS, f"data.demonstrator={__name__}:sum_player", "data.train_batch_size=1", "data.shuffle=false"]
    folder = sft(write_jsonl(tmp_path / "some.jsonl", rows), *settings)
    assert ids_of(folder) == ids_when_played(chat, [HERMES, "#### 5"])
    assert read_metrics(folder)[1]["demonstrations/kept"] == pytest.approx(1 / 3)
    with pytest.raises(AgentR1Error, match="None of the 64 demonstrations"):
        sft(write_jsonl(tmp_path / "none.jsonl", rows[:2]), *settings, name="none")


@pytest.mark.parametrize("family", ["Qwen2.5", "Qwen3.5", "Llama 3.1", "Mistral", "Gemma 4", "gpt-oss", "GLM-4.5"])
def test_a_demonstration_takes_the_models_own_format(sft, stock_template, tmp_path, family):
    model = tiny.save_model(tmp_path / "model", tokenizer=family_format(stock_template, family).tokenizer)
    chat, source = load_chat_format(str(model)), write_jsonl(tmp_path / "shown.jsonl", [{"messages": MESSAGES}])
    shown = ids_of(sft(source, *TOOLS, f"model.path={model}"))
    replies = [chat.read(reply, prompt, [{}]) for prompt, reply in shown]
    assert [(len(reply.calls), reply.content, reply.is_hermes) for reply in replies[:1]] == [
        (1, "", family == "Qwen2.5")
    ]
    played = ids_when_played(chat, [reply[:-1] for _, reply in shown])
    assert [prompt for prompt, _ in played] == [prompt for prompt, _ in shown]


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"messages": MESSAGES[:1]}, [], "line 1: the column 'messages' needs a question, and then"),
        ({"messages": [{"role": "usr", "content": ""}]}, [], "line 1: a message has the role 'usr'"),
        ({"question": "a"}, [], "is no demonstration"),
        ({"messages": MESSAGES}, ["data.max_response_length=8"], "has a response of .* Raise data.max_response_length"),
    ],
)
def test_a_bad_demonstration_is_named(sft, tmp_path, row, overrides, message):
    with pytest.raises(AgentR1Error, match=message):
        sft(write_jsonl(tmp_path / "shown.jsonl", [row]), *overrides)


def test_held_out_conversations_give_a_loss_without_any_reward(sft, tmp_path):
    rows = [{"messages": [{"role": "user", "content": str(number)}, MESSAGES[3]]} for number in range(10)]
    settings = ["trainer={total_training_steps:3,val_before_train:true,test_freq:3}", "actor.optim.lr=1e-2"]
    history = read_metrics(sft(write_jsonl(tmp_path / "shown.jsonl", rows), *settings))
    assert history[-1]["val-aux/loss"] < history[0]["val-aux/loss"] and not any("val-core" in key for key in history[0])


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_run_starts_from_another_and_outlives_it(tmp_path, lora_rank):
    doors, first = (
        [*doors_task(tmp_path / "model"), "data.max_response_length=2", "trainer.save_freq=50"],
        tmp_path / "sft",
    )
    imitating = [
        "algorithm=sft",
        f"data.demonstrator={__name__}:door_player",
        "rollout.n=1",
        f"trainer.default_local_dir={first}",
    ]
    imitating += [f"model.lora_rank={lora_rank}", "actor.optim.lr=1e-2", "rollout.val_kwargs={n:1,temperature:0}"]
    train(configure(*doors, *imitating, "trainer.total_training_steps=20"))
    history = read_metrics(train(configure(*doors, *imitating, "trainer.total_training_steps=40")))
    assert [line["step"] for line in history] == list(range(41)) and history[-1]["val-core/default/acc/mean@1"] == 1

    onwards = [
        *doors,
        f"model.path={first}",
        f"trainer.default_local_dir={tmp_path / 'rl'}",
        "rollout={n:2,val_kwargs:{n:1,temperature:0}}",
    ]
    assert (
        read_metrics(train(configure(*onwards, "trainer.total_training_steps=1")))[0]["val-core/default/acc/mean@1"]
        == 1
    )
    (first / "checkpoints").rename(tmp_path / "gone")
    assert len(read_metrics(train(configure(*onwards, "trainer.total_training_steps=2")))) == 3


def test_a_warm_start_is_trained_once_and_then_reused(tmp_path, monkeypatch, capsys):
    settings = dict(each.split("=", 1) for each in expand(doors_task(tmp_path / "model")))
    (recipe := tmp_path / "recipes/warm_doors").mkdir(parents=True)
    agent = {key: value for key, value in settings.items() if key.startswith("agent.")}
    own = {
        "data": {"demonstrator": f"{__name__}:door_player", "max_response_length": 2},
        "trainer.total_training_steps": 1,
    }
    variant = {
        "when": {"algorithm.name": "sft"},
        "trainer.total_training_steps": 40,
        "actor_rollout_ref.actor.optim.lr": 0.01,
    }
    (recipe / "base.yaml").write_text(json.dumps(agent | own | {"trainer.warm_start": True, "variants": [variant]}))
    monkeypatch.chdir(tmp_path)
    files = [f"{key}={settings[key]}" for key in ("data.train_files", "data.val_files", "model.path")]
    for seed, said in enumerate(["begins with a warm start", "Starting from the warm start"]):
        history = read_metrics(train(configure("recipe=warm_doors", *files, f"trainer.seed={seed}")))
        assert history[0]["val-core/default/acc/mean@1"] == 1 and said in capsys.readouterr().out
    assert len(list(tmp_path.glob("runs/*-sft-*"))) == 1
