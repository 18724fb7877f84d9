"""Frozen weights in two bytes give what float32 ones give under autocast, and trained ones feel small updates."""

import copy
import threading
import warnings

import numpy as np
import pytest
import torch

from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.device import waits_for_device
from agent_r1.engine.frozen_weights import hold_in_two_bytes
from agent_r1.engine.master_weights import spread, untrained_as_published
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.models import load_model
from agent_r1.engine.sampler_copy import SamplerCopy
from tests.helpers import tiny
from tests.helpers.families import FAMILIES
from tests.helpers.support import make_row


@pytest.mark.parametrize("name", FAMILIES)
def test_a_frozen_model_scores_as_the_policy_that_it_is_the_reference_of(name, tmp_path):
    FAMILIES[name].make(initializer_range=0.05).bfloat16().save_pretrained(tmp_path)
    rows, found = [make_row(*pair) for pair in tiny.branching_pairs(0, 2)], []
    for in_two_bytes in (False, True):
        model = load_model(str(tmp_path), "cpu", in_two_bytes=in_two_bytes)
        uses_tree = enable_tree(model, 64) is None
        scores = np.concatenate(ModelRunner(model, uses_tree, 64, dtype=torch.bfloat16).score(rows))
        found.append((uses_tree, sum(weight.nbytes for weight in model.parameters()), scores))
    (trees, sizes, scores) = zip(*found, strict=True)
    assert trees[0] == trees[1] and sizes[1] < 0.85 * sizes[0]
    # Autocast leaves fused experts in float32.
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    np.testing.assert_allclose(*scores, atol=0.02 if has_experts else 1e-5)


def test_weights_in_one_byte_stay_so():
    model = tiny.make_model("qwen2")
    layer = model.model.layers[0].mlp.up_proj
    layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)
    hold_in_two_bytes(model)
    assert (layer.weight.dtype, model.lm_head.weight.dtype) == (torch.float8_e4m3fn, torch.bfloat16)


def published():
    weights = 0.03 * torch.randn(300, 400, generator=torch.Generator().manual_seed(0))
    weights[0, :6] = torch.tensor([0.0, -0.0, 1.0, -0.5, 1e-39, 3e38])
    return weights.bfloat16().float()


def test_spread_weights_round_as_before_and_pass_on_an_update_of_any_size():
    start, weights = published(), published()
    spread([weights])
    assert torch.equal(weights.bfloat16().float(), start)
    for update in (1e-6, -1e-5):
        seen = [((each + update).bfloat16().float() - start)[1:].mean() / update for each in (start, weights)]
        assert seen[0] < 0.25 and seen[1] == pytest.approx(1, abs=0.1)


def test_only_untrained_weights_are_saved_as_published_and_both_kinds_resume_exactly():
    untrained, trained = weights = [published(), published()]
    spread(weights)
    trained[-1, -1] += 1e-6
    before = copy.deepcopy(weights)
    with untrained_as_published(weights):
        saved = copy.deepcopy(weights)
    assert torch.equal(saved[0], published()) and torch.equal(saved[1], before[1])
    spread(saved)
    torch.testing.assert_close([weights, saved], [before, before], atol=0, rtol=0)


def test_the_samplers_copy_follows_a_refresh_and_is_never_cast_in_a_pass():
    plain, tokens = tiny.make_model("qwen2"), torch.arange(20)[None]
    model = copy.deepcopy(plain)
    held = SamplerCopy(model, torch.bfloat16)
    for weight in plain.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert not torch.allclose(model(tokens).logits, plain(tokens).logits, atol=0.1)
        held.refresh()
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)


def test_another_threads_wait_for_the_gpu_does_not_turn_graphs_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)

    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def beside_a_retriever():
        (thread := threading.Thread(target=wait)).start()
        thread.join()

    assert waits_for_device(wait) and not waits_for_device(beside_a_retriever)
