"""Running the local sampler and learner beside plain transformers."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from agent_r1.backends.local.learner import LocalLearner
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.config.actor import OptimConfig
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.cpu_tuning import speed_up_decoding
from agent_r1.engine.engine_choice import engine_without_tree
from agent_r1.engine.engines import TreeEngine
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.sampler import LocalSampler
from agent_r1.model_input import ModelInput
from tests.helpers import tiny
from tests.helpers.support import make_row


def make_sampler(
    plain,
    capacity=4096,
    step_tokens=1024,
    eos_ids=(),
    decode=str,
    device="cpu",
    dtype=torch.float32,
    tree=True,
    drafts=True,
):
    model = copy.deepcopy(plain).to(device)
    runner = ModelRunner(model, tree and enable_tree(model, 512) is None, step_tokens, dtype=dtype)
    engine = TreeEngine(runner, capacity, drafts) if runner.uses_tree else engine_without_tree(runner, 4096 * capacity)
    speed_up_decoding(model, 512, str(dtype).removeprefix("torch."))
    return LocalSampler(engine, eos_ids, decode, ThreadPoolExecutor(1))


def ask(sampler, ids, **params):
    return sampler.sample(ModelInput.of(ids), SamplingParams(**params))


def sample_all(sampler, prompts, **params):
    async def gather():
        requests = (ask(sampler, each, seed=seed, **params) for seed, each in enumerate(prompts))
        return await asyncio.gather(*requests)

    return asyncio.run(gather())


@torch.no_grad()
def assert_plain_logprobs(plain, prompts, samples, temperature, tolerance=1e-4):
    for prompt, sample in zip(prompts, samples, strict=True):
        expected = tiny.plain_logprobs(plain, prompt, sample.token_ids, temperature)
        np.testing.assert_allclose(sample.logprobs, expected, atol=tolerance)


def weighted_loss(batch):
    return (batch.fields["weight"] * batch.outputs["logprobs"] + 0.3 * batch.outputs["entropy"]).sum(), {}


def assert_matches_plain(model, plain, uses_tree, max_tokens, temperature, count=14):
    pairs = tiny.branching_pairs(max_tokens, count)
    rows = [make_row(prompt, reply, weight=index - 6.5) for index, (prompt, reply) in enumerate(pairs)]
    learner = LocalLearner(ModelRunner(model, uses_tree, max_tokens, temperature), OptimConfig())
    for (prompt, reply), row, scores in zip(pairs, rows, learner.score(rows), strict=True):
        log_p = tiny.plain_log_softmax(plain, prompt, reply, temperature)
        chosen = log_p[range(len(reply)), reply]
        np.testing.assert_allclose(scores, chosen.detach(), atol=1e-4)
        (row.fields["weight"][0] * chosen.sum() - 0.3 * (log_p.exp() * log_p).sum()).backward()
    learner.accumulate_gradients(rows, weighted_loss)
    assert_same_gradients(model, plain)


def assert_same_gradients(model, plain):
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert (ours.grad.cpu() - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-4, name
