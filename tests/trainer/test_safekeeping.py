"""What a run must not get wrong about itself: its saved work and its secrets."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from agent_r1 import AgentR1Error, train
from agent_r1.cli import main
from agent_r1.config.load import to_yaml
from agent_r1.config.secrets import without_secrets
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.runs.folder import RunFolder
from agent_r1.trainer.update import Updater
from tests.helpers.support import ROOT, configure, expand, make_task, play, read_metrics, tool_call, write_jsonl

ROWS = [{"question": f"q{number}.", "answer": "1"} for number in range(30)]
FLOW = """
from agent_r1 import AgentFlowBase, AgentFlowOutput

class Flow(AgentFlowBase):
    def __init__(self, **settings):
        self.settings = settings

    async def run(self, sampling_params, raw_prompt, **row):
        step = await self.generate(raw_prompt)
        if self.rng.random() < 0.3:
            raise ValueError(f"refused: {self.settings}")
        return AgentFlowOutput([step])
"""


@pytest.fixture
def own_tasks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        f"model.path={tiny_model}",
        f"data.train_files={write_jsonl(tmp_path / 'tasks.jsonl', ROWS)}",
        f"custom_reward_function.path={ROOT / 'tests/helpers/agents.py'}",
        *("custom_reward_function.name=length_score", "data.train_batch_size=27", "data.max_response_length=3"),
        *("rollout.n=2", "actor.use_kl_loss=false", "trainer.total_training_steps=1"),
    ]


def weights(run, step):
    return load_file(run / f"checkpoints/step_{step}/huggingface/model.safetensors")


def test_running_out_of_memory_takes_smaller_passes_to_the_same_weights(own_tasks, monkeypatch, capsys):
    settings = [
        *own_tasks,
        "rollout.n=8",
        "actor.optim.lr=1e-3",
        "trainer.val_before_train=false",
        "trainer.test_freq=-1",
    ]
    plain, on_tree, passes = train(configure(*settings)), ModelRunner._on_tree, []

    def cramped(network, rows):
        passes.append(network.max_tokens)
        # After one pass has left its gradients.
        if torch.is_grad_enabled() and network.max_tokens > 64 and passes.count(network.max_tokens) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return on_tree(network, rows)

    monkeypatch.setattr(ModelRunner, "_on_tree", cramped)
    run = train(configure(*settings, "trainer.default_local_dir=cramped", "actor.ppo_max_token_len_per_gpu=128"))
    assert "ppo_max_token_len_per_gpu=64" in capsys.readouterr().out
    assert read_metrics(run)[1]["actor/grad_norm"] == pytest.approx(read_metrics(plain)[1]["actor/grad_norm"], rel=1e-4)
    torch.testing.assert_close(weights(run, 1), weights(plain, 1), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("failing_update", "saved"), [(3, [1]), (4, [])])
def test_any_failure_saves_the_last_whole_step_if_that_is_safe(tiny_run, tmp_path, monkeypatch, failing_update, saved):
    take_step, calls = Updater._take_step, []

    def fails(*arguments):
        calls.append(1)
        if len(calls) == failing_update:
            raise ZeroDivisionError
        return take_step(*arguments)

    monkeypatch.setattr(Updater, "_take_step", fails)
    with pytest.raises(ZeroDivisionError):
        train(configure(*tiny_run, "actor.ppo_epochs=2"))
    assert RunFolder(tmp_path / "run").checkpoint_steps() == saved


@pytest.mark.parametrize("damage", ["huggingface/model.safetensors", "policy_optimizer.safetensors", "progress.json"])
def test_damage_is_named_and_kept_and_the_run_goes_on(tiny_run, capsys, damage):
    run = train(configure(*tiny_run, "trainer.save_minutes=1e-9"))
    assert RunFolder(run).checkpoint_steps() == [1, 2]
    expected, file = {name: each.clone() for name, each in weights(run, 2).items()}, run / "checkpoints/step_2" / damage
    file.unlink() if "optimizer" in damage else file.write_bytes(file.read_bytes()[:-9])
    lines = (run / "metrics.jsonl").read_bytes().split(b"\n")
    (run / "metrics.jsonl").write_bytes(broken := b"\n".join([lines[0], b'{"st\xff', *lines[1:]]))
    train(configure(*tiny_run))
    said = capsys.readouterr().out
    assert f"{file} is missing or damaged" in said and "Line 2 of" in said and "Resuming from step 1" in said
    torch.testing.assert_close(weights(run, 2), expected, atol=0, rtol=0)
    assert [line["step"] for line in read_metrics(run)] == [0, 1, 2]
    assert (run / "damaged/1/metrics.jsonl").read_bytes() == broken and (run / "damaged/1/step_2").is_dir()


def test_no_planted_secret_is_written_or_shown(own_tasks, tmp_path, monkeypatch, capfd):
    (tmp_path / "flow.py").write_text(FLOW)
    planted = {
        "token": "'${oc.env:PLANTED}'",
        "header": "'X ${oc.env:OPAQUE}'",
        "copy": "'${actor_rollout_ref.rollout.agent.flow_args.header}'",
        "database": "'postgres://u:hush-2@host/db'",
        "search": "'http://host/?q=1&api_key=hush-3'",
        "api_keys": "[hush-4,hush-5]",
        "passwd": "hush-6",
        "servers": "[{name:a,password:hush-7}]",
    }
    settings = [*own_tasks, *(f"agent.flow_args.{key}={value}" for key, value in planted.items())]
    settings += [
        "agent.default_agent_flow=flow.py:Flow",
        "trainer.max_failed_share=0.9",
        "trainer.logger=[tensorboard]",
    ]
    monkeypatch.setenv("OPAQUE", "hush-0-0123456789")
    monkeypatch.setenv("PLANTED", "hush-1")
    run = train(configure(*settings))
    monkeypatch.setenv("PLANTED", "hush-rotated")
    assert train(configure(*settings, "trainer.total_training_steps=2")) == run

    assert "refused" in json.loads((run / "errors.jsonl").read_text().splitlines()[0])["error"]
    assert [file for file in run.rglob("*") if file.is_file() and b"hush" in file.read_bytes()] == []
    assert "${oc.env:PLANTED}" in (run / "config.yaml").read_text() and "postgres://u:***@host" in to_yaml(
        configure(*settings)
    )
    assert main(["eval", str(run)]) == 1
    said = "".join(capfd.readouterr())
    assert "hush" not in said and "does not hold the secret in" in said and "Resuming from step 1" in said


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_key_that_a_reward_reads_by_itself_is_never_shown(own_tasks, tmp_path, monkeypatch, capfd, isolation):
    (tmp_path / "leaky.py").write_text(
        "import os\n"
        "def compute_score(**arguments):\n"
        "    key, other = os.environ['JUDGE_API_KEY'], open('key.txt').read()\n"
        "    raise ValueError(f'401 for https://judge/?api_key={other}&q=1, which refuses {key}')\n"
    )
    (tmp_path / "key.txt").write_text("sk-hush-from-a-file")
    monkeypatch.setenv("JUDGE_API_KEY", "sk-hush-from-the-environment")
    reward = "custom_reward_function={path:leaky.py,name:compute_score}", f"agent.isolation={isolation}"
    assert main(["train", *expand([*own_tasks, *reward, "trainer.default_local_dir=run"])]) == 1
    said = "".join(capfd.readouterr())
    assert "?api_key=***&q=1, which refuses ***" in said and "hush" not in said
    assert "401" in (tmp_path / "run/errors.jsonl").read_text() and "401" in (tmp_path / "run/status.json").read_text()
    assert [file for file in (tmp_path / "run").rglob("*") if file.is_file() and b"hush" in file.read_bytes()] == []


def test_an_error_that_ends_the_run_hides_keys_and_keeps_the_code_that_it_quotes(own_tasks, monkeypatch):
    def fails(metrics):
        raise RuntimeError("sorted(rows, key=len)") from OSError("Authorization: Bearer hush-0123456789")

    with pytest.raises(RuntimeError) as caught:
        train(configure(*own_tasks), on_iteration=fails)
    assert (str(caught.value), str(caught.value.__cause__)) == ("sorted(rows, key=len)", "Authorization: Bearer ***")


def test_a_key_in_a_tools_result_reaches_neither_the_model_nor_the_rollouts(chat, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-hush-0123")
    flow = "agent.default_agent_flow=agent_env_loop", f"agent.flow_args={{env_type:tool,tools:['{__name__}:search']}}"
    reward = f"custom_reward_function={{path:{ROOT}/tests/helpers/agents.py,name:length_score}}"
    _, prompts = play(chat, [tool_call("search"), "ok"], [make_task()], *flow, reward, "data.max_prompt_length=2000")
    assert "401 for ***" in prompts[1] and "hush" not in prompts[1]


def search() -> str:
    return f"401 for {os.environ['SEARCH_API_KEY']}"


def test_ordinary_settings_are_no_secrets():
    flat = {"a.answer_key": "x", "a.eos_token": "</s>", "a.max_tokens": 5, "a.api_key_env": "KEY", "a.monkey": "x"}
    flat |= {
        "a.url": "http://host:80/a?b=1",
        "a.key": None,
        "a.use_auth": True,
        "a.bypass": "x",
        "a.cost_per_token": 0.5,
    }
    assert without_secrets(flat) == flat
    arguments = ["--api-key", "k", "--port", "1", "--hf-token=k"]
    assert without_secrets({"args": arguments})["args"] == ["--api-key", "***", "--port", "1", "--hf-token=***"]


def test_a_secret_in_a_wrong_setting_is_not_echoed():
    with pytest.raises(AgentR1Error, match=r"u:\*\*\*@"):
        configure("rollout.server='http://u:hush@host'")
