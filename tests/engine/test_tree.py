"""The prefix tree is an optimisation only: it must agree with plain transformers on plain rows."""

import copy

import numpy as np
import pytest
import torch

from agent_r1.backends.local.learner import LocalLearner
from agent_r1.config.actor import OptimConfig
from agent_r1.engine import logprobs, tree
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.models import enable_gradient_checkpointing
from tests.helpers import tiny
from tests.helpers.engine import assert_matches_plain, weighted_loss
from tests.helpers.support import make_row
from tests.helpers.tiny import branching_pairs


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("max_tokens", "temperature"), [(1, 1.0), (45, 0.6), (4096, 1.7)])
def test_logprobs_and_gradients_equal_plain_rows(family, max_tokens, temperature, device, monkeypatch):
    monkeypatch.setitem(tree.MIN_BLOCK_QUERIES, device, 16)
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, device, 300 * 20)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 300 * 45)
    plain = tiny.make_model(family, tie_word_embeddings=family == "qwen2")
    model = copy.deepcopy(plain).to(device)
    assert enable_tree(model, 512) is None
    assert_matches_plain(model, plain, True, max_tokens, temperature)


def test_gradient_checkpointing_recomputes_and_changes_nothing():
    plain = tiny.make_model(attention_dropout=0.5)
    model = copy.deepcopy(plain)
    enable_tree(model, 512)
    enable_gradient_checkpointing(model)
    passes = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: passes.append(1))
    assert_matches_plain(model, plain, True, 4096, 0.8)
    assert len(passes) == 3  # scoring, the forward pass, and its recomputation


def test_a_window_longer_than_any_row_is_no_obstacle():
    plain = tiny.make_model("mistral", sliding_window=512)
    model = copy.deepcopy(plain)
    assert enable_tree(model, 512) is None
    assert_matches_plain(model, plain, True, 64, 1.0)


@pytest.mark.parametrize("uses_tree", [True, False])
def test_values_and_their_gradients_equal_plain_rows(uses_tree):
    plain, plain_head = tiny.make_model(), torch.nn.Linear(32, 1)
    model, head = copy.deepcopy(plain), copy.deepcopy(plain_head)
    if uses_tree:
        enable_tree(model, 512)
    pairs = branching_pairs(3)
    rows = [make_row(*pair) for pair in pairs]
    learner = LocalLearner(ModelRunner(model, uses_tree, 50, value_head=head), OptimConfig())
    for (prompt, reply), values in zip(pairs, learner.score(rows), strict=True):
        expected = plain_head(plain.model(torch.tensor([prompt + reply])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]
        np.testing.assert_allclose(values, expected.detach(), atol=1e-5)
        expected.square().sum().backward()
    learner.accumulate_gradients(rows, lambda batch: (batch.outputs["values"].square().sum(), {}))
    for ours, theirs in zip([*model.model.parameters(), head.weight], [*plain.model.parameters(), plain_head.weight]):  # noqa: B905
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


def test_bfloat16_arithmetic_stays_close(device):
    model = tiny.make_model(initializer_range=0.05).to(device)
    enable_tree(model, 512)
    rows = [make_row(*pair, weight=1.0) for pair in branching_pairs(1)]
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        model.zero_grad()
        LocalLearner(ModelRunner(model, True, 64, dtype=dtype), OptimConfig()).accumulate_gradients(rows, weighted_loss)
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_row_and_the_budget(seed):
    sequences = [np.array(prompt + reply) for prompt, reply in branching_pairs(seed, 30)]
    trees = list(tree.pack(sequences, 40))
    assert sorted(index for each in trees for index in each.paths) == list(range(len(sequences)))
    for each in trees:
        assert len(each.tokens) <= max(40, *(1.5 * len(sequences[index]) for index in each.paths))
        for index, path in each.paths.items():
            assert each.tokens[path].tolist() == sequences[index].tolist()
    (whole,) = tree.pack(sequences, 10**6)
    assert len(whole.tokens) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


def test_a_prompt_over_the_budget_is_still_shared():
    (only,) = tree.pack([np.array([1] * 1030 + [reply] * 10) for reply in range(2, 10)], 1024)
    assert len(only.tokens) == 1030 + 80
