"""Choosing the engine for a model that has no tree."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.engine.chain_engine import ChainEngine, RowCost
from agent_r1.engine.cohort_engine import CohortEngine
from agent_r1.engine.engines import Engine
from agent_r1.engine.equivalence_check import failure, plain_scores, probe_rows
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import rope_switch
from agent_r1.engine.request import Request
from agent_r1.engine.row_cache import RowCache

TRIAL_BYTES = 2**40


def engine_without_tree(runner: ModelRunner, cache_bytes: float) -> Engine:
    """The fastest engine without a tree that, in a trial, samples as plain transformers does."""
    config = runner.model.config
    # Both depend on the length of the batch's longest row, which a short trial would not show.
    if rope_switch(config) or getattr(config.get_text_config(), "attn_temperature_tuning", False):
        return CohortEngine(runner)
    one_token = RowCache([0])
    with torch.inference_mode(), runner.autocast():
        one_token.advance(runner, [[0]])
    if one_token.is_understood():
        cost, exact = RowCost.of(one_token), replace(runner, dtype=torch.float32)
        for adds_many in (True, False):
            if (
                failure(runner.model, partial(_trial_gap, ChainEngine(exact, TRIAL_BYTES, cost, adds_many), exact))
                is None
            ):
                return ChainEngine(runner, cache_bytes, cost, adds_many)
    return CohortEngine(runner)


def _trial_gap(engine: Engine, runner: ModelRunner) -> float:
    """The engine's largest log-prob gap to plain transformers, over two turns of prompts of several lengths."""
    prompts = [row.tokens.tolist() for row in probe_rows(runner.model)]
    requests: list[Request] = []
    for _ in range(2):
        histories = [request.tokens for request in requests] or [[] for _ in prompts]
        params = SamplingParams(max_tokens=2, seed=0)
        requests = [Request(old + new, params, (), str) for old, new in zip(histories, prompts, strict=True)]
        for request in requests:
            engine.admit(request)
        for _ in range(params.max_tokens):
            engine.step()
        for request in requests:
            engine.remove(request)
    rows = [
        TrainingSample(np.array(each.tokens), np.arange(each.prompt_length, each.max_length), {}) for each in requests
    ]
    return np.abs(np.concatenate([each.logprobs for each in requests]) - plain_scores(runner.model, rows)).max()
