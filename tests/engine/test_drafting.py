"""Guesses save passes, and change neither a reply nor its log-probs."""

import random
from itertools import islice

import numpy as np
import pytest
import torch

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.engine import drafter, kv_pool
from agent_r1.engine.drawing import Draw, draw
from agent_r1.engine.request import Request
from tests.helpers import tiny
from tests.helpers.engine import assert_plain_logprobs, make_sampler, sample_all
from tests.helpers.families import FAMILIES

PROMPTS = [[5, 9, 2, 3], [5, 9, 2, 3], [5, 9, 7], [8], *([first, 4, 4, 1, 6] for first in range(4))]


def repetitive(name="Llama 3.1"):
    """With a dozen tokens and a low temperature, a random model often says what it has said before."""
    return FAMILIES[name].make(vocab_size=12)


def turns(sampler, **params):
    prompts, found = PROMPTS, []
    for _ in range(3):
        samples = sample_all(sampler, prompts, **{"max_tokens": 12, "temperature": 0.25} | params)
        found += zip(prompts, samples, strict=True)
        prompts = [[*prompt, *sample.token_ids][:20] + [3] for prompt, sample in zip(prompts, samples, strict=True)]
    return found


def assert_same_replies(drafted, undrafted):
    for (_, ours), (_, theirs) in zip(drafted, undrafted, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)


@pytest.mark.parametrize("name", ["Llama 3.1", "Gemma 4", "gpt-oss", "Phi-4-mini"])
@pytest.mark.parametrize(("capacity", "step_tokens", "cost_per_key"), [(4096, 1024, 1), (110, 11, 10**6)])
def test_guesses_right_or_wrong_leave_the_replies_as_they_are(
    name, capacity, step_tokens, cost_per_key, device, monkeypatch
):
    monkeypatch.setattr(kv_pool, "COST_PER_KEY", cost_per_key)
    monkeypatch.setattr(drafter.Drafter, "least_chance", lambda self, rows: 0)
    plain = repetitive(name)
    with_drafts, without = (
        make_sampler(plain, capacity, step_tokens, [0], device=device, drafts=on) for on in (True, False)
    )
    drafted = turns(with_drafts)
    assert_same_replies(drafted, turns(without))
    assert_plain_logprobs(plain, *zip(*drafted, strict=True), 0.25, tolerance=5e-4)
    assert with_drafts.engine.tokens_computed > without.engine.tokens_computed
    assert with_drafts.engine._cache.held == with_drafts.engine._promised == 0


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 3, "top_p": 0.9}, {"stop": ("3, 3", "7, 1")}])
def test_every_way_to_sample_keeps_its_replies(params, monkeypatch):
    monkeypatch.setattr(drafter.Drafter, "least_chance", lambda self, rows: 0)
    assert_same_replies(*(turns(make_sampler(repetitive(), drafts=on), **params) for on in (True, False)))


def test_replies_that_were_seen_with_earlier_weights_take_few_passes():
    sampler, passes = make_sampler(tiny.make_model()), []
    for _ in range(4):
        sampler.drop_cache()
        sampler.engine.passes = 0
        sample_all(sampler, PROMPTS, max_tokens=24, temperature=0)
        passes.append(sampler.engine.passes)
    assert passes[0] >= 22 and passes[-1] <= 8


def test_it_backs_off_where_guesses_miss_or_the_pass_is_full():
    flat, computed = tiny.make_model(initializer_range=0.02), []
    for on in (True, False):
        sampler = make_sampler(flat, drafts=on)
        sample_all(sampler, PROMPTS * 2, max_tokens=60)
        computed.append(sampler.engine.tokens_computed)
    assert computed[0] <= 1.02 * computed[1]
    chances = [drafter.Drafter("cpu").least_chance(rows) for rows in (1, 32, 512)]
    assert chances == sorted(chances) and chances[-1] > 0.9


@pytest.mark.parametrize("vocabulary", [7, 256, 1000])
def test_a_draw_is_the_inverse_of_the_cumulative_distribution(vocabulary):
    logits = 3 * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))
    requests = [Request([1], SamplingParams(max_tokens=9, temperature=0.8, seed=seed), (), str) for seed in range(200)]
    draws = [Draw(seed % 4, request, seed % 3) for seed, request in enumerate(requests)]
    probs = (logits.double() / 0.8).softmax(-1).numpy()
    for seed, (token, logprob) in enumerate(draw(draws, logits.__getitem__, vocabulary, logits.device)):
        (quantile,) = islice(iter(random.Random(seed).random, None), seed % 3, seed % 3 + 1)
        assert token == np.searchsorted(probs[seed % 4].cumsum(), quantile, "right")
        assert logprob == pytest.approx(np.log(probs[seed % 4, token]), abs=1e-5)


def test_a_saved_drafter_guesses_as_it_did_at_its_snapshot(tmp_path):
    def play(own, reply):
        request, context, drafts = Request([1], SamplingParams(max_tokens=9), (), str), drafter.Context(), []
        for at, token in enumerate(reply, 1):
            drafts.append(own.draft(request, context, 0.3, 8))
            request.tokens.append(token)
            request.logprobs.append(0.0)
            request.finish_reason = "length" if at == len(reply) else None
            own.learn(request, context)
        return drafts

    # As characters, the first two ids are a pair of surrogates.
    reply, first, resumed = [0xD800, 0xDC00, 7, 8], drafter.Drafter("cpu"), drafter.Drafter("cpu")
    for _ in range(5):
        play(first, reply)
    snapshot, expected = first.snapshot(), play(first, reply)
    for _ in range(20):
        play(first, [2, 3, 4, 5])
    snapshot.save(tmp_path)
    resumed.load(tmp_path)
    assert expected[0][:2] == reply[:2] and play(resumed, reply) == expected
