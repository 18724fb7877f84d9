"""Every supported family computes what plain transformers does, and samples in batches."""

import copy
import random
from functools import cache

import numpy as np
import pytest
import torch

from agent_r1.backends.local.learner import LocalLearner
from agent_r1.config.actor import OptimConfig
from agent_r1.engine import attention, kv_pool, logprobs, tree
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import packing_obstacle
from agent_r1.engine.models import enable_gradient_checkpointing
from tests.helpers import tiny
from tests.helpers.engine import (
    assert_matches_plain,
    assert_plain_logprobs,
    assert_same_gradients,
    make_sampler,
    sample_all,
)
from tests.helpers.families import FAMILIES, ROPE_SWITCH
from tests.helpers.support import make_row

every_family = pytest.mark.parametrize("name", FAMILIES)


@every_family
def test_logprobs_and_gradients_equal_plain_rows(name, device, monkeypatch):
    monkeypatch.setitem(tree.MIN_BLOCK_QUERIES, device, 16)
    monkeypatch.setattr(attention, "EXPLICIT_QUERIES", 9)
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, device, 300 * 10)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 300 * 15)
    plain = FAMILIES[name].make()
    model = copy.deepcopy(plain).to(device)
    obstacle = enable_tree(model, 512)
    assert ("chains" if obstacle else "tree") == FAMILIES[name].shares, obstacle
    enable_gradient_checkpointing(model)
    assert_matches_plain(model, plain, obstacle is None, 64, 0.7, count=5)


@every_family
def test_values_and_their_gradients_equal_plain_rows(name):
    plain = torch.nn.ModuleList([FAMILIES[name].make(), torch.nn.Linear(32, 1)])
    model, head = ours = copy.deepcopy(plain)
    pairs = tiny.branching_pairs(3, 3)
    rows = [make_row(*pair) for pair in pairs]
    learner = LocalLearner(ModelRunner(model, enable_tree(model, 512) is None, 50, value_head=head), OptimConfig())

    def plain_values(ids):
        return plain[1](plain[0].base_model(input_ids=ids, use_cache=False).last_hidden_state)[0, :, 0]

    for (prompt, reply), values in zip(pairs, learner.score(rows), strict=True):
        expected = tiny.at_reply(plain_values, plain[0], prompt, reply)
        np.testing.assert_allclose(values, expected.detach(), atol=1e-4)
        expected.square().sum().backward()
    learner.accumulate_gradients(rows, lambda batch: (batch.outputs["values"].square().sum(), {}))
    assert_same_gradients(ours, plain)


@every_family
def test_two_turns_of_uneven_requests_sample_as_plain_rows(name, device, monkeypatch):
    monkeypatch.setattr(kv_pool, "BLOCK_QUERIES", 7)
    monkeypatch.setattr(kv_pool, "COST_PER_KEY", 2)
    plain = FAMILIES[name].make()
    sampler = make_sampler(plain, 200, step_tokens=13, eos_ids=range(25), device=device)
    prompts = [[7], *(prompt for prompt, _ in tiny.branching_pairs(0, 4))]
    for _ in range(2):
        samples = sample_all(sampler, prompts, max_tokens=8, temperature=0.7)
        assert_plain_logprobs(plain, prompts, samples, 0.7, tolerance=2e-4)
        prompts = [prompts[row] + sample.token_ids + [9, 4, 2][: row % 4] for row, sample in enumerate(samples)]


@cache
def forward_passes(name):
    rng = random.Random(0)
    prompts = [[rng.randrange(300) for _ in range(rng.randint(ROPE_SWITCH + 1, 40))] for _ in range(64)]
    sampler, passes = make_sampler(FAMILIES[name].make()), []
    sampler.engine._runner.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    assert all(len(sample.token_ids) == 16 for sample in sample_all(sampler, prompts, max_tokens=16))
    return len(passes)


@every_family
def test_64_requests_of_16_tokens_take_at_most_twice_llamas_passes(name):
    assert 16 <= forward_passes(name) <= 2 * forward_passes("Llama 3.1") <= 2 * 17


@pytest.mark.parametrize("uses_tree", [True, False])
def test_a_reply_that_crosses_the_original_context_follows_plain_passes_over_each_prefix(uses_tree, device):
    plain = FAMILIES["Phi-4-mini"].make()
    prompts = [list(range(1, length)) for length in (13, 13, ROPE_SWITCH + 1, ROPE_SWITCH + 2)]
    sampler = make_sampler(plain, 60, step_tokens=5, device=device, tree=uses_tree)
    samples = sample_all(sampler, prompts, max_tokens=8)
    rows = [make_row(prompt, sample.token_ids) for prompt, sample in zip(prompts, samples, strict=True)]
    for row, sample, scores in zip(rows, samples, sampler.engine._runner.score(rows), strict=True):
        with torch.no_grad():
            log_p = [plain(torch.tensor(row.tokens[None, :end])).logits[0, -1].log_softmax(-1) for end in row.targets]
        expected = [each[token] for each, token in zip(log_p, sample.token_ids, strict=True)]
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scores, expected, atol=1e-4)


@every_family
@torch.no_grad()
def test_the_config_tells_which_models_mix_packed_rows(name):
    model, row = FAMILIES[name].make(), torch.arange(5, 12)[None]
    packed = model(input_ids=row.repeat(1, 2), position_ids=torch.arange(7).repeat(2)[None], use_cache=False).logits
    stay_apart = torch.allclose(packed[:, :7], packed[:, 7:], atol=1e-4)
    assert (packing_obstacle(model.config) is None) == (stay_apart and name != "gpt-oss")  # mended after 5.9
