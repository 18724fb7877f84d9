"""One engine of two tensor-parallel ranks, against plain transformers. The last three tests break it."""

import asyncio
import re
import threading
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1.backends import choice, remote_sampler
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.errors import RunError, SamplerFailure
from agent_r1.model_input import ModelInput
from tests.helpers import tiny
from tests.helpers.support import configure, make_row

PROMPTS = [list(range(10, 10 + length)) for length in (5, 40, 200, 230)]
PARAMS = SamplingParams(max_tokens=12, temperature=0.7)


@pytest.fixture(scope="module")
def engine(route, tiny_model, chat, tmp_path_factory):
    settings = [f"model.path={tiny_model}", "rollout.temperature=0.7", "data.max_response_length=3500"]
    config = configure(*route.overrides(width=2), *settings, "actor.use_kl_loss=false")
    with choice.opened(config, chat, False, tmp_path_factory.mktemp("run"), pytest.fail) as backend:
        yield backend


@pytest.fixture
def awake(engine):
    engine.sync.push()
    yield engine
    engine.sync.release()


def sample(backend, prompts, **changes):
    async def together():
        return await asyncio.gather(
            *(backend.sampler.sample(ModelInput.of(each), replace(PARAMS, **changes)) for each in prompts)
        )

    return asyncio.run(together())


def running_requests(backend, route):
    if route.on_verl:
        import ray

        server = backend.sync.replicas[0].servers[0]
        return ray.get(server.__ray_call__.remote(lambda s: s.engine.output_processor.get_num_unfinished_requests()))
    metrics = urlopen(f"{backend.sampler._client.url}/metrics").read().decode()
    return float(re.search(r"vllm:num_requests_running{.*} (\S+)", metrics)[1])


def test_each_sync_brings_the_weights_and_no_stale_cache(engine, route, tiny_model, tmp_path):
    earlier = None
    for version in range(3):
        engine.learners.save(folder := tmp_path / str(version))
        plain = AutoModelForCausalLM.from_pretrained(folder / "huggingface")
        engine.sync.push()
        replies = sample(engine, PROMPTS) + sample(engine, PROMPTS, seed=1)
        engine.sync.release()
        rows = [
            {"prompt_ids": prompt, "response_ids": reply.token_ids, "logprobs": reply.logprobs}
            for prompt, reply in zip(PROMPTS * 2, replies, strict=True)
        ]
        tiny.assert_sampled_by(plain, rows, 0.7, route.tolerance)
        if earlier:
            with pytest.raises(AssertionError):
                tiny.assert_sampled_by(earlier, rows, 0.7, 2 * route.tolerance)
        earlier = plain
        loss = lambda batch: (batch.outputs["logprobs"].sum(), {})  # noqa: E731
        engine.learners.policy.update([make_row(PROMPTS[1], [3, 4, 5])], loss, 0.02)


def test_the_same_weights_are_written_once(engine, route, monkeypatch):
    if route.on_verl:
        pytest.skip("verl's replicas take no folder")
    writes, save = [], engine.learners.save_for_sampler
    monkeypatch.setattr(engine.learners, "save_for_sampler", lambda *where: writes.append(save(*where)))
    replies = []
    for _ in range(2):
        engine.sync.push(version=7)
        replies.append(sample(engine, PROMPTS[:1], temperature=0)[0].token_ids)
        engine.sync.release()
    assert len(writes) == 1 and replies[0] == replies[1]


def test_a_seed_decides_the_reply_whoever_shares_the_batch(awake):
    (alone,), (other,) = sample(awake, PROMPTS[:1], seed=2**62), sample(awake, PROMPTS[:1], seed=5)
    assert alone.token_ids == sample(awake, PROMPTS, seed=2**62)[0].token_ids != other.token_ids


@pytest.mark.parametrize("limit", [8 / 2, np.int64(4), torch.tensor(4)])
def test_any_whole_number_is_a_limit(awake, limit):
    (reply,) = sample(awake, PROMPTS[:1], max_tokens=limit, temperature=np.float32(0), top_k=np.int32(-1))
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


def test_a_stop_string_counts_in_the_reply_only(awake, chat):
    prompt = chat.encode("Say STOP now \N{REPLACEMENT CHARACTER}")
    (whole,) = sample(awake, [prompt], temperature=0)
    (same,) = sample(awake, [prompt], temperature=0, stop=("STOP",))
    assert same.token_ids == whole.token_ids and len(same.token_ids) > 1
    replies = (sample(awake, [prompt], seed=seed)[0] for seed in range(50))
    seed, reply = next((seed, each) for seed, each in enumerate(replies) if chat.decode(each.token_ids[:3]).isascii())
    (cut,) = sample(awake, [prompt], seed=seed, stop=(chat.decode(reply.token_ids[:3], keep_special=True),))
    assert (cut.token_ids, cut.finish_reason) == (reply.token_ids[:3], "stop")


def test_the_history_budget_knows_the_cache(engine):
    assert 4012 <= engine.sampler.cache_tokens < 10**9


def test_a_cancelled_request_leaves_the_engine(awake, route):
    async def cancel_once_running():
        long = replace(PARAMS, max_tokens=3500, temperature=0)
        requests = [asyncio.ensure_future(awake.sampler.sample(ModelInput.of(prompt), long)) for prompt in PROMPTS]
        while not await asyncio.to_thread(running_requests, awake, route):
            assert not all(request.done() for request in requests)
        for request in requests:
            request.cancel()
        # Ray repeats a cancellation that overtook its request only after two seconds. The wait is counted in short
        # replies, which replies of 3,500 tokens would outlast on a machine of any speed.
        for replies in range(1, 61):
            await awake.sampler.sample(ModelInput.of(PROMPTS[0]), PARAMS)
            running = await asyncio.to_thread(running_requests, awake, route)
            if replies >= 3 and not running:
                break
        return running

    assert asyncio.run(cancel_once_running()) == 0


def test_a_skipped_sync_fails(engine, route):
    if route.on_verl:
        asyncio.run(engine.sync.replicas[0].wake_up())
    else:
        engine.sync._tell("wake_up")
    with pytest.raises(RunError):
        sample(engine, PROMPTS[:1])
    with pytest.raises(SamplerFailure):
        engine.sync.release()
    engine.sampler._failure = None
    engine.sync.release()


def test_an_engine_that_falls_silent_is_named(engine, monkeypatch):
    engine.sync.push()
    monkeypatch.setattr(remote_sampler, "SECONDS_PER_TOKEN", 0)
    monkeypatch.setattr(engine.sampler, "_timeout", 1)
    (core,) = [each for each in psutil.Process().children(recursive=True) if "EngineCor" in each.name()]
    core.suspend()
    try:
        with pytest.raises(RunError, match="finished no reply for 1 s"):
            sample(engine, PROMPTS)
    finally:
        core.resume()
    with pytest.raises(SamplerFailure, match="rollout.timeout"):
        engine.sync.release()


def test_an_engine_that_dies_during_a_command_is_named(engine, route):
    if route.on_verl:
        pytest.skip("verl sends its commands through Ray")
    (core,) = [each for each in psutil.Process().children(recursive=True) if "EngineCor" in each.name()]
    core.suspend()
    threading.Timer(1, core.kill).start()
    with pytest.raises(SamplerFailure, match="engine died during /wake_up"):
        engine.sync.push()
