"""The CPU's faster arithmetic, beside plain transformers."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import AgentR1Error, train
from agent_r1.engine import attention, cpu_tuning, onednn_attention
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.packed_linear import can_pack
from tests.helpers import tiny
from tests.helpers.engine import assert_matches_plain
from tests.helpers.support import ROOT, configure, read_metrics, read_rollouts

HAS_INSTRUCTIONS = can_pack("int8") and can_pack("bfloat16")
needs_instructions = pytest.mark.skipif(
    not HAS_INSTRUCTIONS, reason="the CPU lacks the instructions, so it emulates them"
)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
BESIDE_THE_EMULATION = """
import torch
from agent_r1.engine import packed_linear

torch.manual_seed(0)
rows, weight, bias = torch.randn(16, 256), torch.randn(96, 256), torch.randn(96)
# The outlier keeps the other int8 levels low, so that torch's kernel cannot overflow on a CPU without VNNI.
weight[:, :2] = torch.tensor([12, 0])
rounded = [each.bfloat16().requires_grad_() for each in (rows, weight, bias)]

def products():
    output = torch.nn.functional.linear(*rounded)
    total = torch.ones_like(rounded[1]).addmm_(output.T, rounded[0])
    return output, total, *torch.autograd.grad(output, rounded, output), packed_linear._int8_product(weight, bias)(rows)

expected = products()
import benchmarks.emulated_precisions
emulated = [*products(), packed_linear._float_product(weight, bias, torch.bfloat16)(rows)]
for ours, theirs in zip(emulated, [*expected, expected[0]], strict=True):
    assert torch.isclose(ours, theirs, rtol=1e-6, atol=1e-5).float().mean() > 0.98
"""


@needs_instructions
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("int8", 0.06)])
def test_packed_layers_follow_the_weights_and_leave_training_exact(dtype, tolerance):
    plain, tokens = tiny.make_model("qwen2", initializer_range=0.05), torch.arange(40).view(2, 20)
    model = copy.deepcopy(plain)
    packed = cpu_tuning.speed_up_decoding(model, 1, dtype)
    assert len(packed) == 4 * model.config.num_hidden_layers + 1
    for _ in range(2):
        with torch.inference_mode():
            ours, expected = model(tokens).logits, plain(tokens).logits
        assert 1e-4 < (ours - expected).norm() / expected.norm() < tolerance
        torch.testing.assert_close(model(tokens).logits, expected)
        for weight in plain.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        model.load_state_dict(plain.state_dict())
        for layers in packed:
            layers.forget_weights()


@needs_onednn
def test_gradients_from_onednn_equal_plain_ones(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_tuning, "MIN_ONEDNN_WEIGHTS", 0)
    plain = tiny.make_model("qwen2")
    model = copy.deepcopy(plain)
    assert enable_tree(model, 512) is None
    cpu_tuning.speed_up_training(model)
    assert_matches_plain(model, plain, True, 1024, 0.7)


@needs_onednn
@pytest.mark.parametrize("queries_per_piece", [7, 384])
def test_gradients_from_onednns_attention_equal_plain_ones(monkeypatch, queries_per_piece):
    monkeypatch.setattr(onednn_attention, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(onednn_attention, "MIN_SCORES", 0)
    monkeypatch.setattr(attention, "ONEDNN_QUERIES", queries_per_piece)
    monkeypatch.delattr(attention, "scaled_dot_product_attention")
    plain = tiny.make_model("qwen2")
    model = copy.deepcopy(plain)
    assert enable_tree(model, 512) is None
    assert_matches_plain(model, plain, True, 1024, 0.7)


@needs_instructions
@pytest.mark.parametrize("setting", ["rollout.dtype=int8", "rollout.dtype=bfloat16"])
def test_a_coarser_sampler_follows_training_and_is_corrected(tiny_run, setting):
    folder = train(configure(*tiny_run, setting, "model.dtype=bfloat16", "trainer.save_freq=1"))
    for line in read_metrics(folder)[1:]:
        assert 1e-4 < line["rollout/logprob_gap"] < 0.1
        assert line["actor/rollout_is_weight"] == pytest.approx(1, abs=0.05)
    policy = AutoModelForCausalLM.from_pretrained(folder / "checkpoints/step_1/huggingface")
    tiny.assert_sampled_by(policy, read_rollouts(folder, "train_000002"), tolerance=0.5)


@needs_instructions
def test_the_correction_can_be_declined_and_int8_needs_the_cpus_sampler(tiny_run):
    declined = configure(*tiny_run, "rollout.dtype=int8", "algorithm.rollout_correction.rollout_is=null")
    assert declined.algorithm.rollout_correction.rollout_is is None
    with pytest.raises(AgentR1Error, match="built-in sampler on a CPU"):
        train(configure(*tiny_run, "rollout.dtype=int8", "rollout.server=start"))


@needs_onednn
def test_the_benchmarks_emulation_gives_the_numbers_of_torchs_own_kernels():
    subprocess.run([sys.executable, "-c", BESIDE_THE_EMULATION], cwd=ROOT, check=True)


@needs_onednn
@pytest.mark.skipif(HAS_INSTRUCTIONS, reason="the CPU has the instructions")
def test_a_cpu_without_the_instructions_passes_these_tests_by_emulation():
    arguments = ["-m", "pytest", "-q", "-p", "benchmarks.emulated_precisions", "-k", "not onednn and not emulation"]
    run = subprocess.run([sys.executable, *arguments, __file__], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout
