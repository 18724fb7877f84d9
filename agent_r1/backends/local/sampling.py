"""Sampling on the policy's own weights."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from agent_r1.backends.local.learners import LocalLearners
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.engine.cpu_tuning import speed_up_decoding
from agent_r1.engine.engine_choice import engine_without_tree
from agent_r1.engine.engines import Engine, TreeEngine
from agent_r1.engine.frozen_weights import is_in_two_bytes
from agent_r1.engine.kv_pool import bytes_per_token
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.packed_linear import can_pack
from agent_r1.engine.sampler import LocalSampler
from agent_r1.engine.sampler_copy import SamplerCopy
from agent_r1.errors import ConfigError


class SharedWeights:
    """The built-in sampler on the policy's own weights, and its weight sync, which mostly just drops caches.

    A sampler that is to run during updates has a copy of the weights, and a thread, of its own.
    """

    def __init__(self, learners: LocalLearners, config: Config, chat: ChatFormat) -> None:
        self._policy = runner = learners.policy.runner
        executor = learners.executor
        if config.trainer.max_staleness:
            runner, executor = replace(runner, model=_copy_of(runner.model)), ThreadPoolExecutor(1, "sampling")
        dtype = config.actor_rollout_ref.rollout.dtype
        if dtype and config.trainer.device == "cpu":
            if not can_pack(dtype):
                raise ConfigError(f"This CPU has no instructions for {dtype}. Remove actor_rollout_ref.rollout.dtype.")
            # Only the linear layers gain from fewer bits.
            runner = runner if is_in_two_bytes(runner.model) else replace(runner, dtype=torch.float32)
        elif dtype:
            runner = replace(runner, dtype=getattr(torch, dtype))
        self._runner = runner
        # Its trial passes come first: tuned layers would keep a copy of weights that a checkpoint may yet replace.
        engine = executor.submit(_make_engine, runner, config, chat).result()
        self._decoding_layers = speed_up_decoding(
            runner.model, config.data.max_response_length, dtype or config.actor_rollout_ref.model.dtype, bool(dtype)
        )
        is_cast = runner.device.type == "cuda" and runner.dtype != torch.float32
        self._copy = SamplerCopy(runner.model, runner.dtype) if is_cast else None
        self.sampler = LocalSampler(
            engine, chat.eos_ids, partial(chat.decode, keep_special=True), executor, chat.never_sampled
        )
        # A sampler that runs during updates never rests for a snapshot, and its run is not exactly reproducible.
        self.state = engine.drafter if isinstance(engine, TreeEngine) and not config.trainer.max_staleness else None

    @torch.no_grad()
    def push(self, version: int | None = None) -> None:
        if self._runner.model is not self._policy.model:
            own = self._runner.trainable()
            for name, weight in self._policy.trainable().items():
                own[name].copy_(weight)
        if self._copy:
            self._copy.refresh()

    def release(self) -> None:
        self.sampler.drop_cache()
        for layer in self._decoding_layers:
            layer.forget_weights()

    def take_metrics(self) -> dict[str, float]:
        engine = self.sampler.engine
        metrics: dict[str, float] = {"tokens/sampler": engine.tokens_computed, "rollout/forward_passes": engine.passes}
        engine.tokens_computed = engine.passes = 0
        return metrics


def _copy_of(model: Any) -> Any:
    """A copy of the model with its own trainable weights, which shares the frozen ones."""
    # A trial pass swaps the data of two-byte weights, which the other thread must not see.
    shared = {
        id(weight): torch.nn.Parameter(weight.data, False) if weight.dtype == torch.bfloat16 else weight
        for weight in model.parameters()
        if not weight.requires_grad
    }
    return copy.deepcopy(model, shared)


def _make_engine(runner: ModelRunner, config: Config, chat: ChatFormat) -> Engine:
    cache_bytes = config.actor_rollout_ref.rollout.cache_gb * 1e9
    if not runner.uses_tree:
        return engine_without_tree(runner, cache_bytes)
    token_bytes = bytes_per_token(runner)
    capacity = int(cache_bytes / token_bytes)
    longest = config.data.longest_row(chat.context_length)
    if capacity < longest:
        raise ConfigError(
            f"The sampler's cache holds {capacity} tokens, but one prompt and reply may have {longest}. "
            f"Raise actor_rollout_ref.rollout.cache_gb above {longest * token_bytes / 1e9:.2g}."
        )
    return TreeEngine(runner, capacity, config.actor_rollout_ref.rollout.drafting)
