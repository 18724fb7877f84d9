"""Runs whose weights take fewer bytes, and the estimate that comes before them."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen2Config

from agent_r1 import AgentR1Error, train
from agent_r1.backends import memory_check
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.backends.memory_estimate import estimate
from agent_r1.cli import main
from tests.helpers import tiny
from tests.helpers.families import FAMILIES
from tests.helpers.support import configure, read_metrics, read_rollouts

LAST = "checkpoints/step_2/huggingface"
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "vocab_size": 152064}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("published"), hidden_size=64, intermediate_size=64, head_dim=16)
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    return folder


def weights_in(folder):
    return {name: weight.float() for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


def train_twice(settings, tmp_path):
    """A run, once it has ended as one does that was resumed half-way."""
    whole, resumed = train(configure(*settings)), f"trainer.default_local_dir={tmp_path / 'resumed'}"
    for steps in (1, 2):
        in_two = train(configure(*settings, resumed, f"trainer.total_training_steps={steps}"))
    torch.testing.assert_close(weights_in(in_two / LAST), weights_in(whole / LAST), atol=0, rtol=0)
    return whole


def test_an_untrained_export_in_bfloat16_is_the_published_model(tiny_run, published, tmp_path):
    run = train(configure(*tiny_run, f"model={{path:{published},dtype:bfloat16}}", "actor.optim.lr=0"))
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "export"), weights_in(published), atol=0, rtol=0)
    assert read_metrics(run)[1]["actor/kl_loss"] == 0


def test_small_updates_reach_the_bfloat16_policy_and_it_resumes_exactly(tiny_run, published, tmp_path):
    settings = [
        *tiny_run,
        f"model={{path:{published},dtype:bfloat16}}",
        "actor.optim={lr:1e-5,lr_scheduler_type:constant}",
    ]
    start, end = weights_in(published), weights_in(train_twice(settings, tmp_path) / LAST)
    large = {name: weight.abs() > 0.1 for name, weight in start.items() if "proj" in name}
    moved = torch.cat([(end[name].bfloat16() != start[name])[own] for name, own in large.items()])
    # Two steps are at most a twenty-fifth of such a weight's rounding interval.
    assert 0.002 < moved.float().mean() < 0.04


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_on_a_quantized_base_trains_resumes_and_exports_what_sampled(tiny_run, published, tmp_path, dtype, capsys):
    model = f"model={{path:{published},dtype:{dtype},lora_rank:4,quantization:nf4}}"
    run = train_twice([*tiny_run, model, "trainer.save_freq=1", "actor.optim.lr_scheduler_type=constant"], tmp_path)
    tolerance = 1e-3 if dtype == "float32" else 0.3
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        published, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    tiny.assert_sampled_by(base.dequantize(), read_rollouts(run, "train_000001"), tolerance=tolerance)
    assert main(["export", str(run / "checkpoints/step_1"), str(tmp_path / "export")]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    tiny.assert_sampled_by(exported, read_rollouts(run, "train_000002"), tolerance=tolerance)
    assert main(["export", str(run), str(tmp_path / "last")]) == 0
    for name, more in {"run": [], "merged": ["--model", str(tmp_path / "last")]}.items():
        assert main(["eval", str(run), "--output", str(tmp_path / f"eval_{name}"), *more]) == 0
        validated, again = read_rollouts(run, "val_000002"), read_rollouts(tmp_path / f"eval_{name}", "val_000000")
        assert again[0]["logprobs"][0] == pytest.approx(validated[0]["logprobs"][0], abs=tolerance)


def test_what_an_adapter_learned_is_not_rounded_away_by_quantizing_again(tiny_run, published, tmp_path):
    settings = [*tiny_run, f"model={{path:{published},lora_rank:4,quantization:nf4}}"]
    first, folder = train(configure(*settings)), f"trainer.default_local_dir={tmp_path}/next"
    with pytest.raises(AgentR1Error, match="Quantizing it again.*lora_adapter_path"):
        train(configure(*settings, f"model.path={first}", folder))
    second = train(configure(*settings, f"model.lora_adapter_path={first}", folder, "trainer.val_before_train=true"))
    ended, began = read_rollouts(first, "val_000002"), read_rollouts(second, "val_000000")
    assert began[0]["logprobs"][0] == pytest.approx(ended[0]["logprobs"][0], abs=1e-4)


@pytest.mark.parametrize("more", ["model.lora_rank=0", "rollout.server=start", "backend=verl"])
def test_quantization_is_refused_where_it_would_be_ignored(tiny_run, more):
    with pytest.raises(AgentR1Error, match="quantization is for LoRA on the local back end"):
        train(configure(*tiny_run, "model={lora_rank:4,quantization:nf4}", more))


@pytest.mark.parametrize(
    "settings",
    ["dtype:bfloat16", "dtype:bfloat16,lora_rank:4", "lora_rank:4,quantization:nf4", "train_only:[self_attn]"],
)
def test_the_estimate_counts_the_bytes_that_each_role_holds(tiny_run, published, chat, settings):
    config = configure(*tiny_run, f"model={{path:{published},{settings}}}")
    learners = LocalLearners(config, chat, False, print)
    models = [runner.model for runner in (learners.policy.runner, learners._reference) if runner]
    found = estimate(config, memory_check.shapes_of(config, False), 100, 1e9, False)
    assert found.weights == pytest.approx(sum(each.nbytes for model in models for each in model.parameters()), rel=0.04)
    assert found.optimizer == 3 * sum(each.nbytes for each in learners.policy.runner.trainable().values())
    learners.close()


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(tiny_run, tmp_path, monkeypatch):
    Qwen2Config(**QWEN_7B).save_pretrained(tmp_path / "7b")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "7b")
    monkeypatch.setattr(memory_check, "device_bytes", lambda config: 16e9)
    settings = [*tiny_run, f"model.path={tmp_path / '7b'}"]
    with pytest.raises(
        AgentR1Error, match=r"weights 60\.9, optimizer 91\.4.*has 16\.0 GB.*quantization=nf4"
    ) as refusal:
        train(configure(*settings))
    said = []
    memory_check.check_memory(
        configure(*settings, *str(refusal.value).partition("fit with ")[2].splitlines()[0].split()),
        False,
        None,
        said.append,
    )
    assert float(said[0].split()[2]) < 16


@pytest.mark.parametrize(
    "more",
    [
        ["trainer.val_only=true"],
        ["trainer.check_memory=false"],
        ["backend=verl", "+verl.actor_rollout_ref.actor.fsdp_config.offload_policy=true"],
    ],
)
def test_a_run_is_not_refused_for_memory_that_it_may_not_need(tiny_run, tmp_path, monkeypatch, more):
    Qwen2Config(**QWEN_7B).save_pretrained(tmp_path / "7b")
    monkeypatch.setattr(memory_check, "device_bytes", lambda config: 80e9)
    said = []
    memory_check.check_memory(configure(*tiny_run, f"model.path={tmp_path / '7b'}", *more), False, None, said.append)
    assert ("optimizer" in said[0]) == (more != ["trainer.val_only=true"])


@pytest.mark.parametrize(
    ("settings", "fits"), [([], False), (["trainer.n_gpus_per_node=1", "backend=local", "model.lora_rank=8"], True)]
)
def test_the_estimate_counts_a_server_on_a_learners_gpu_beside_adams_moments(tmp_path, monkeypatch, settings, fits):
    Qwen2Config(**QWEN_7B).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=80e9))
    shared = ["profile=cluster", f"model.path={tmp_path}", "rollout.server=start", "trainer.n_gpus_per_node=2"]
    config, said = configure(*shared, *settings), []
    if fits:
        memory_check.check_memory(config, False, None, said.append)
        assert "vLLM" not in said[0]
    else:
        with pytest.raises(AgentR1Error, match=r"vLLM 40\.0.*fit with rollout.gpu_memory_utilization=0.25"):
            memory_check.check_memory(config, False, None, said.append)


@pytest.mark.parametrize(
    "name", ["Qwen3-Coder", "GLM-4.5", "DeepSeek V3", "gpt-oss", "Qwen3.6 MoE", "Granite 4 hybrid"]
)
def test_lora_leaves_routers_and_experts_alone_and_reads_back(name, tiny_run, tmp_path):
    FAMILIES[name].make(num_hidden_layers=2).save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    few = [
        "data={train_batch_size:1,max_response_length:2}",
        "trainer={total_training_steps:1,val_before_train:false,test_freq:-1}",
    ]
    run = train(configure(*tiny_run, *few, f"model={{path:{tmp_path / 'model'},lora_rank:2}}"))
    adapted = {part for name in weights_in(run / "checkpoints/step_1/huggingface") for part in name.split(".")}
    assert "o_proj" in adapted and not adapted & {"experts", "gate", "router", "shared_expert_gate"}
    assert main(["export", str(run), str(tmp_path / "export")]) == 0


def test_a_run_whose_adapter_is_on_the_experts_goes_on_with_it(tiny_run, tmp_path):
    FAMILIES["Qwen3-Coder"].make().save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    settings = [*tiny_run, f"model={{path:{tmp_path / 'model'},lora_rank:2}}"]
    as_released = configure(*settings, "trainer.total_training_steps=1")
    as_released.actor_rollout_ref.model._adapts_experts = True
    train(as_released)
    assert any(".experts." in name for name in weights_in(train(configure(*settings)) / LAST))
