"""An estimate of a run's memory on one device, by role, from its models' configs alone."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from agent_r1.config.schema import Config
from agent_r1.engine.cpu_tuning import LONG_REPLY, MAX_FROZEN_COPY_BYTES
from agent_r1.engine.logprobs import KEPT_LOGITS, LOGITS_PER_CHUNK
from agent_r1.engine.model_traits import is_router
from agent_r1.engine.multimodal import in_towers, towers

RUNTIME_BYTES = {"cpu": 0.6e9, "cuda": 1e9}
"""The fixed memory overhead: the interpreter with torch, or a CUDA context with its libraries."""
NF4_BYTES = 0.5 + 4 / 64
MOMENT_BYTES, GRADIENT_BYTES = 8, 4


@dataclass(frozen=True)
class Estimate:
    """A run's memory use on one device, in bytes. Training and sampling take turns, unless rollouts are async."""

    weights: float
    optimizer: float
    """The gradients and Adam's moments."""
    activations: float
    cache: float
    """The built-in sampler's keys and values, and its copy of the weights."""
    vllm: float
    peak: float
    least: float
    """The peak without the activations and the cache, which smaller passes or shorter episodes would shrink."""

    def __str__(self) -> str:
        roles = {"weights": self.weights, "optimizer": self.optimizer, "activations": self.activations}
        roles |= {"cache": self.cache, "vLLM": self.vllm}
        parts = ", ".join(f"{role} {size / 1e9:.1f}" for role, size in roles.items() if size)
        return f"about {self.peak / 1e9:.1f} GB ({parts})"


class Shape:
    """A model's sizes, from its skeleton."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton, unused, head = skeleton, towers(skeleton), skeleton.get_output_embeddings()
        self._weights = {name: weight.numel() for name, weight in skeleton.named_parameters()}
        self._used = [name for name in self._weights if not in_towers(name, unused)]
        self._linear = {
            name: module.weight.shape
            for name, module in skeleton.named_modules()
            if type(module) is torch.nn.Linear
            and module is not head
            and not (is_router(name) or in_towers(name, unused))
        }
        self.total = sum(self._weights.values())
        self.linear = sum(shape.numel() for shape in self._linear.values())
        self.head = head.weight.numel()
        self.vocabulary, self.width = head.weight.shape
        self.trained = cache(self._trained)

    def _trained(self, rank: int, targets: tuple[str, ...], train_only: tuple[str, ...]) -> int:
        if rank:
            return sum(
                rank * sum(shape) for name, shape in self._linear.items() if not targets or name.endswith(targets)
            )
        return sum(
            self._weights[name] for name in self._used if not train_only or set(train_only) & set(name.split("."))
        )

    def saved_per_token(self, compute_bytes: int, checkpointing: bool) -> float:
        """The activation bytes per token that the backward pass needs: norm states in float32, and matmul outputs."""
        text = self._skeleton.config.get_text_config()
        layers = getattr(text, "num_hidden_layers", 1)
        expert = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0)
        has_experts = any("experts" in name for name in self._weights)
        routed = 4 * expert * getattr(text, "num_experts_per_tok", 0) if has_experts else 0
        results = sum(shape[0] for shape in self._linear.values()) / layers
        per_layer = 4 * 3 * self.width + compute_bytes * (1.5 * results + routed)
        return 4 * self.width * layers + 2 * per_layer if checkpointing else layers * per_layer


def estimate(config: Config, shapes: dict[str, Shape], longest: int, capacity: float, shares_gpu: bool) -> Estimate:
    """Estimate the run's memory on one device.

    `shapes` has the policy, and any critic and teacher. `shares_gpu` says whether vLLM is on this device too.
    """
    settings, device = config.actor_rollout_ref, config.trainer.device
    model, policy, in_process = settings.model, shapes["policy"], config.backend_spec.in_process
    ranks, compute_bytes = config.trainer.ranks, getattr(torch, model.dtype).itemsize
    targets = () if isinstance(model.target_modules, str) else tuple(model.target_modules)
    offloads = {"policy": settings.actor.fsdp_config, "critic": config.critic.model.fsdp_config}
    weights = moments = gradients = asleep = 0.0
    for role in shapes.keys() & offloads.keys():
        shape, fsdp = shapes[role], offloads[role]
        trained = shape.trained(model.lora_rank, targets, tuple(model.train_only)) / ranks
        own = (
            _frozen_bytes(shape, compute_bytes, model.quantization) / ranks + 4 * trained
            if model.lora_rank
            else 4 * shape.total / ranks
        )
        trained = 0 if config.trainer.val_only else trained
        weights, moments = weights + own, moments + MOMENT_BYTES * trained
        gradients = max(gradients, GRADIENT_BYTES * trained)
        asleep += 0 if in_process else fsdp.param_offload * own + fsdp.optimizer_offload * MOMENT_BYTES * trained
    # verl keeps its reference in main memory.
    weights += compute_bytes * policy.total if in_process and config.needs_reference and not model.lora_rank else 0
    weights += compute_bytes * shapes["teacher"].total if "teacher" in shapes else 0

    tokens = max(settings.actor.ppo_max_token_len_per_gpu, longest)
    logits = 4 * (min(KEPT_LOGITS, tokens * policy.vocabulary) + 3 * LOGITS_PER_CHUNK[device])
    casts = 2 * (policy.linear + policy.head) if in_process and compute_bytes == 2 and not model.lora_rank else 0
    activations = tokens * policy.saved_per_token(compute_bytes, model.enable_gradient_checkpointing) + logits + casts
    activations = 0 if config.trainer.val_only else activations
    own_cache = settings.rollout.cache_gb * 1e9 + _copy_bytes(config, policy) if config.sampler_shares_weights else 0
    vllm = settings.rollout.gpu_memory_utilization * capacity if shares_gpu else 0

    def peak(activations: float, own_cache: float) -> float:
        training, sampling = gradients + activations, own_cache + vllm
        if config.trainer.max_staleness or (device == "cuda" and own_cache):
            return RUNTIME_BYTES[device] + weights + moments + training + sampling
        resident = weights + moments - asleep
        # Offloaded models come to the GPU one at a time.
        loaded = asleep / len(shapes.keys() & offloads.keys())
        return RUNTIME_BYTES[device] + resident + max(loaded + training, sampling)

    return Estimate(
        weights, moments + gradients, activations, own_cache, vllm, peak(activations, own_cache), peak(0, 0)
    )


def _frozen_bytes(shape: Shape, compute_bytes: int, quantization: str | None) -> float:
    quantized = shape.linear if quantization else 0
    return NF4_BYTES * quantized + compute_bytes * (shape.total - quantized)


def _copy_bytes(config: Config, policy: Shape) -> float:
    model, dtype = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout.dtype
    size = getattr(torch, dtype or model.dtype).itemsize * (policy.linear + policy.head)
    if config.trainer.device == "cuda":
        return 0 if model.lora_rank or (dtype or model.dtype) == "float32" else size
    if (dtype or model.dtype) == "float32" and config.data.max_response_length < LONG_REPLY:
        return 0
    return 0 if model.quantization or (model.lora_rank and not dtype and size > MAX_FROZEN_COPY_BYTES) else size
