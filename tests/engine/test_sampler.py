import asyncio
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from agent_r1.engine import cpu_tuning, kv_pool
from agent_r1.engine.engines import TreeEngine
from agent_r1.errors import RunError
from tests.helpers import tiny
from tests.helpers.engine import ask, assert_plain_logprobs, make_sampler, sample_all
from tests.helpers.families import FAMILIES
from tests.helpers.tiny import branching_pairs

PROMPT = [5, 9, 200, 31, 7, 7, 42]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("capacity", "step_tokens"), [(4096, 1024), (70, 1024), (150, 5)])
def test_logprobs_equal_plain_rows_under_any_budget(family, capacity, step_tokens, device, monkeypatch):
    monkeypatch.setattr(kv_pool, "COST_PER_BLOCK", 30)
    monkeypatch.setattr(kv_pool, "BLOCK_QUERIES", 11)
    plain = tiny.make_model(family)
    prompts = [prompt for prompt, _ in branching_pairs(0)] * 2
    sampler = make_sampler(plain, capacity, step_tokens, eos_ids=range(20), device=device)
    samples = sample_all(sampler, prompts, max_tokens=12, temperature=0.7)
    assert_plain_logprobs(plain, prompts, samples, 0.7)
    alone = sample_all(make_sampler(plain, eos_ids=range(20)), prompts[:1], max_tokens=12, temperature=0.7)
    assert alone[0].token_ids == samples[0].token_ids


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("qwen3", {"num_attention_heads": 14, "head_dim": 80})])
@pytest.mark.parametrize("capacity", [4096, 400])
def test_long_replies_read_only_their_own_paths(family, shape, capacity, monkeypatch):
    """With the small cache, later requests get the slots of earlier ones, in any order."""
    monkeypatch.setattr(kv_pool, "COST_PER_KEY", 2)
    passes, paths = [], kv_pool.SparsePaths
    monkeypatch.setattr(kv_pool, "SparsePaths", lambda own: passes.append(set(map(len, own))) or paths(own))
    plain = tiny.make_model(family, initializer_range=0.05, **shape)
    for prompts in ([PROMPT] * 10, [PROMPT * (1 + number % 3) for number in range(20)]):
        samples = sample_all(make_sampler(plain, capacity, eos_ids=range(3)), prompts, max_tokens=30)
        assert_plain_logprobs(plain, prompts, samples, 1.0)
    assert {len(lengths) > 1 for lengths in passes} == {False, True}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen2", {"num_attention_heads": 14, "head_dim": 80}),
        ("mistral", {"sliding_window": 100, "head_dim": 512}),
        ("gpt_oss", {"sliding_window": 70, "num_local_experts": 4, "num_attention_heads": 6}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_long_paths_odd_heads_and_experts(family, shape, device):
    plain = tiny.make_model(family, initializer_range=0.05, **shape)
    prompts = [PROMPT * length for length in (1, 9, 10, 40, 170)]
    sampler = make_sampler(plain, step_tokens=2048, device=device)
    assert isinstance(sampler.engine, TreeEngine)
    assert_plain_logprobs(plain, prompts, sample_all(sampler, prompts, max_tokens=5), 1.0)


@pytest.mark.parametrize("name", ["Qwen2.5", "Gemma 2", "Gemma 4", "gpt-oss", "Qwen3.5", "LFM2"])
def test_bfloat16_stays_close(name, device):
    plain = FAMILIES[name].make(initializer_range=0.05)
    samples = sample_all(make_sampler(plain, device=device, dtype=torch.bfloat16), [PROMPT] * 8, max_tokens=6)
    assert_plain_logprobs(plain, [PROMPT] * 8, samples, 1.0, tolerance=0.05)


@pytest.mark.parametrize("on_onednn", [False, hasattr(torch.ops.mkldnn, "_linear_pointwise")])
@pytest.mark.parametrize("requests", [5, 16])
def test_long_replies_keep_their_logprobs_on_packed_weights(requests, on_onednn, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "onednn_decodes_faster", lambda: on_onednn)
    plain = tiny.make_model("qwen2")
    assert_plain_logprobs(
        plain, [PROMPT] * requests, sample_all(make_sampler(plain), [PROMPT] * requests, max_tokens=30), 1.0
    )


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch was built without oneDNN")
def test_many_rows_keep_their_logprobs_on_onednn(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_tuning, "MIN_ONEDNN_WEIGHTS", 0)
    plain, prompts = tiny.make_model("qwen2"), [[first, *PROMPT] for first in range(50)]
    assert_plain_logprobs(plain, prompts, sample_all(make_sampler(plain), prompts, max_tokens=2), 1.0)


def test_greedy_equals_generate():
    plain = tiny.make_model(eos_token_id=None)
    expected = plain.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)[0, len(PROMPT) :].tolist()
    (sample,) = sample_all(make_sampler(plain), [PROMPT], max_tokens=20, temperature=0)
    assert (sample.token_ids, sample.finish_reason) == (expected, "length")


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (5, 1.0), (-1, 0.6), (8, 0.7)])
def test_frequencies_follow_the_distribution_that_transformers_would_use(top_k, top_p):
    plain = tiny.make_model()
    logits = tiny.plain_log_softmax(plain, PROMPT, [0], 0.5).detach()
    logits = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k if top_k > 0 else 300)(None, logits))
    expected = logits.softmax(-1)[0]
    samples = sample_all(make_sampler(plain), [PROMPT] * 4000, max_tokens=1, temperature=0.5, top_k=top_k, top_p=top_p)
    counts = Counter(sample.token_ids[0] for sample in samples)
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 4000 - expected[token]) for token in range(300)) < 0.025
    assert_plain_logprobs(plain, [PROMPT], samples[:1], 0.5)


def test_a_stop_string_ends_the_reply_even_across_tokens():
    plain = tiny.make_model()
    (free,) = sample_all(make_sampler(plain), [PROMPT], max_tokens=10)

    def decode(ids):
        return "".join(f"[{token}]" for token in ids)

    stop = decode(free.token_ids[3:5])[1:-1]
    (cut,) = sample_all(make_sampler(plain, decode=decode), [PROMPT], max_tokens=10, stop=("never", stop, "[42]"))
    assert (cut.token_ids, cut.finish_reason) == (free.token_ids[:5], "stop")


def test_each_prefix_is_computed_once_across_requests_and_turns():
    sampler = make_sampler(tiny.make_model())
    first = sample_all(sampler, [PROMPT] * 8, max_tokens=5, temperature=0.3)
    prompts = [PROMPT + sample.token_ids + [1, 2] for sample in first] + [PROMPT, PROMPT[:3]]
    second = sample_all(sampler, prompts, max_tokens=5)
    rows = [prompt + sample.token_ids[:-1] for prompt, sample in zip(prompts, second, strict=True)]
    assert sampler.engine.tokens_computed == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def test_requests_that_trickle_in_share_their_passes(monkeypatch):
    sampler = make_sampler(tiny.make_model("llama"))
    sample_all(sampler, [PROMPT] * 3, max_tokens=1)
    steps, step, sleep = [], sampler.engine.step, asyncio.sleep
    sampler.engine.step = lambda: steps.append(step())

    async def trickle():
        late, tasks = [[7, 8], [9, 10]], []

        async def one_arrives(seconds):
            if seconds and late:
                tasks.append(asyncio.create_task(ask(sampler, late.pop(), max_tokens=1)))
            await sleep(0)

        monkeypatch.setattr(asyncio, "sleep", one_arrives)
        await ask(sampler, PROMPT, max_tokens=1)
        return await asyncio.gather(*tasks)

    assert len(asyncio.run(trickle())) == 2 and len(steps) == 1


def test_requests_join_and_leave_while_others_decode():
    sampler = make_sampler(tiny.make_model())

    async def scenario():
        long = asyncio.create_task(ask(sampler, PROMPT, max_tokens=100))
        abandoned = asyncio.create_task(ask(sampler, [8], max_tokens=3000))
        for turn in range(3):
            await ask(sampler, [turn + 1], max_tokens=2)
            assert not long.done()
        abandoned.cancel()
        return await long

    assert len(asyncio.run(scenario()).token_ids) == 100
    assert sampler.engine.tokens_computed < 140


def test_a_failed_step_reaches_its_callers_and_spoils_nothing():
    plain = tiny.make_model()
    sampler = make_sampler(plain, capacity=50)
    with pytest.raises(IndexError):
        sample_all(sampler, [[*PROMPT, 10**6]], max_tokens=2)
    with pytest.raises(RunError, match="cache_gb"):
        sample_all(sampler, [PROMPT], max_tokens=50)
    assert_plain_logprobs(plain, [PROMPT], sample_all(sampler, [PROMPT], max_tokens=4), 1.0)


def test_a_block_of_attention_holds_only_paths_that_share_their_keys():
    def group(start):
        return [(np.array([*range(start, start + 900), 5000 + start + n]), 1) for n in range(8)]

    turns = [(np.arange(start, start + 700), 40) for start in (2000, 3000)]
    blocks, _ = kv_pool._cut([*group(0), *group(1000), *turns, (np.arange(4000, 4600), 600)])
    assert [[new for _, new in block] for block in blocks] == [[1] * 8, [1] * 8, [40], [40], [256], [256], [88]]
