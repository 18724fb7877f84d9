"""What verl's workers hold, move and send."""

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import tiny
from tests.helpers.families import FAMILIES
from tests.helpers.support import configure, make_row
from tests.on_verl.test_trees import COMMON, PAIRS, loss

ROWS = [make_row(*pair) for pair in PAIRS[:3]]
MODELS = {name: FAMILIES[name].make for name in ("Qwen3-Coder", "GLM-4.5", "Gemma 3, multimodal", "gpt-oss", "Qwen3.5")}
MODELS["Mixtral"] = lambda: tiny.make_model("mixtral", num_local_experts=4, num_experts_per_tok=2)


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return f"model.path={folder}"


def engine_of(verl, role="policy"):
    return verl.worker._roles[role].engine


@pytest.mark.parametrize("name", MODELS)
def test_vllm_is_sent_the_tensors_of_the_models_files(name, machine, one_rank, tmp_path):
    settings = [*machine.overrides, saved(MODELS[name](), tmp_path), *COMMON, "actor.use_kl_loss=false"]
    sent, stored = (
        dict(engine_of(one_rank(configure(*settings)))._as_stored()),
        load_file(tmp_path / "model.safetensors"),
    )
    assert all("lm_head" in tied for tied in sent.keys() - stored.keys())
    torch.testing.assert_close({name: sent[name].cpu() for name in stored}, stored, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["GLM-4.5", "DeepSeek V3"])
def test_lora_on_a_mixture_of_experts_trains_and_gathers_only_its_adapter(
    name, machine, one_rank, tmp_path, monkeypatch
):
    from torch.distributed.tensor import DTensor

    model = saved(FAMILIES[name].make(), tmp_path / "model")
    verl = one_rank(configure(*machine.overrides, model, *COMMON, "model.lora_rank=2"))
    assert verl.policy.update(ROWS, loss, 0.01).grad_norm > 0
    gathered, full_tensor = [], DTensor.full_tensor
    monkeypatch.setattr(DTensor, "full_tensor", lambda shard: gathered.append(shard.numel()) or full_tensor(shard))
    verl.worker.save_policy(tmp_path / "adapter", "bfloat16")
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert sum(gathered) == sum(each.numel() for each in adapter.values())
    assert not {part for name in adapter for part in name.split(".")} & {"experts", "gate"}


def test_an_offloaded_model_moves_once_for_all_mini_batches(machine, one_rank, tiny_model, monkeypatch):
    verl, moves = one_rank(configure(*machine.overrides, f"model.path={tiny_model}", *COMMON)), []
    monkeypatch.setattr(engine_of(verl), "_is_offload_param", True)
    monkeypatch.setattr(engine_of(verl), "to", lambda device, **what: moves.append(device))
    for _ in range(8):
        verl.policy.update(ROWS, loss, 0.0)
    assert len(moves) == 1
    verl.worker.free_memory()
    assert len(moves) == 2 and moves[-1] == "cpu"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_in_bfloat16_only_what_is_trained_has_four_bytes(lora_rank, machine, one_rank, tmp_path):
    model = saved(tiny.make_model(initializer_range=0.05).bfloat16(), tmp_path / "model")
    verl = one_rank(configure(*machine.overrides, model, *COMMON, f"model={{dtype:bfloat16,lora_rank:{lora_rank}}}"))
    for role in ("policy", "reference"):
        is_trained = role == "policy" or lora_rank > 0
        for weight in engine_of(verl, role).module.parameters():
            assert weight.dtype == (torch.float32 if is_trained and weight.requires_grad else torch.bfloat16)
        assert {buffer.dtype for buffer in engine_of(verl, role).module.buffers()} == {torch.float32}
    assert [each.tolist() for each in verl.policy.score(ROWS)] == [
        each.tolist() for each in verl.reference_logprobs(ROWS)
    ]
    assert verl.policy.update(ROWS, loss, 0.0).grad_norm > 0


def test_small_updates_reach_the_sampler_and_an_untrained_checkpoint_is_the_published_model(
    machine, one_rank, tmp_path
):
    model = saved(tiny.make_model().bfloat16(), tmp_path / "model")
    verl = one_rank(configure(*machine.overrides, model, *COMMON, "model.dtype=bfloat16"))
    verl.worker.save_policy(tmp_path / "untrained", "float32")
    verl.policy.update(ROWS, loss, 2e-5)
    verl.worker.save_policy(tmp_path / "sent", "bfloat16")
    start, untrained, sent = (
        load_file(tmp_path / name / "model.safetensors") for name in ("model", "untrained", "sent")
    )
    torch.testing.assert_close(untrained, {name: each.float() for name, each in start.items()}, atol=0, rtol=0)
    matrices = [name for name in start if "proj" in name]
    assert {sent[name].dtype for name in matrices} == {torch.bfloat16}
    assert (
        0.002
        < torch.cat([(sent[name] != start[name])[start[name].abs() > 0.1] for name in matrices]).float().mean()
        < 0.04
    )
