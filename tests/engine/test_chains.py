"""Models without a tree still share what they can."""

import copy

import pytest
import torch
from transformers import AttentionInterface

from agent_r1.engine import row_cache
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.attention import TREE_ATTENTION, tree_attention
from agent_r1.engine.chain_engine import ChainEngine
from agent_r1.engine.cohort_engine import CohortEngine
from agent_r1.engine.model_runner import ModelRunner
from tests.helpers import tiny
from tests.helpers.engine import assert_matches_plain, assert_plain_logprobs, make_sampler, sample_all
from tests.helpers.families import FAMILIES
from tests.helpers.support import make_row

PROMPT = list(range(40, 80))


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3-Next", "LFM2"])
def test_a_group_shares_its_prompt_and_each_turn_goes_on_from_the_last(name):
    plain = FAMILIES[name].make()
    sampler = make_sampler(plain)
    first = sample_all(sampler, [PROMPT] * 4, max_tokens=5)
    assert sampler.engine.tokens_computed == len(PROMPT) - 1 + 4 * 5
    sampler.engine.tokens_computed = 0
    prompts = [PROMPT + sample.token_ids + [1, 2, 3] for sample in first]
    assert_plain_logprobs(plain, prompts, sample_all(sampler, prompts, max_tokens=5), 1.0)
    assert sampler.engine.tokens_computed == 4 * (3 + 5)


def test_different_prompts_share_their_beginning():
    plain, prompts = FAMILIES["Qwen3.5"].make(), [[*PROMPT, task, 1, 2] for task in range(4)]
    sampler = make_sampler(plain)
    assert_plain_logprobs(plain, prompts, sample_all(sampler, prompts, max_tokens=1), 1.0)
    assert sampler.engine.tokens_computed == len(PROMPT) + 4 * 3


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen3.5"])
@pytest.mark.parametrize("capacity", [1, 4096])
def test_requests_join_and_leave_the_batch_whatever_the_cache_keeps(name, capacity):
    plain = FAMILIES[name].make()
    sampler = make_sampler(plain, capacity, eos_ids=range(40), tree=False)
    assert isinstance(sampler.engine, ChainEngine)
    prompts = [prompt for prompt, _ in tiny.branching_pairs(1)]
    assert_plain_logprobs(plain, prompts, sample_all(sampler, prompts, max_tokens=9), 1.0)


def test_an_unknown_cache_runs_requests_of_one_length_together(monkeypatch):
    monkeypatch.setattr(row_cache, "KNOWN_LAYERS", set())
    plain, passes = FAMILIES["LFM2"].make(), []
    sampler = make_sampler(plain, eos_ids=range(30))
    assert isinstance(sampler.engine, CohortEngine)
    sampler.engine._runner.model.register_forward_hook(lambda *_: passes.append(1))
    prompts = [PROMPT, PROMPT[:5]] * 8
    assert_plain_logprobs(plain, prompts, sample_all(sampler, prompts, max_tokens=6), 1.0)
    assert len(passes) == 2 * 6


def test_steps_that_extend_each_other_train_as_one_chain_and_chains_in_one_pass():
    rows = [make_row([first, *PROMPT[:end]], PROMPT[end : end + 5]) for first in (1, 2) for end in (10, 20, 35)]
    runner = ModelRunner(FAMILIES["Qwen3.5"].make(), False, 1024)
    ((members, _),) = runner.micro_batches(rows)
    assert (sorted(members), runner.tokens_computed) == (list(range(6)), 2 * len(PROMPT))


def test_a_model_that_does_something_unknown_to_its_logits_keeps_doing_it():
    plain = tiny.make_model()
    plain.register_forward_hook(lambda _, inputs, output: setattr(output, "logits", torch.sin(output.logits)))
    model = copy.deepcopy(plain)
    assert "off by" in enable_tree(model, 512)
    assert_matches_plain(model, plain, False, 64, 0.7)


def test_a_window_that_the_attention_function_is_not_told_of_is_an_obstacle(monkeypatch):
    def untold(*args, sliding_window, **kwargs):
        return tree_attention(*args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, TREE_ATTENTION, untold)
    model = tiny.make_model("mistral", sliding_window=100)
    assert "off by" in enable_tree(model, 512)
    assert model.config.sliding_window == 100
    assert enable_tree(model, 100) is None
