"""Fixes for slow spots of torch on x86 CPUs. In float32, none changes a result beyond rounding."""

import ctypes
import os
import platform
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from agent_r1.engine.packed_linear import PackedLayers, can_pack, pack_layers

FEW_ROWS = range(4, 49)
PACKED_ROWS = 16
PACK_AFTER_CALLS = 12
LONG_REPLY = 2 * PACK_AFTER_CALLS
"""The length of reply from which a float32 copy of the weights repays its making."""
MIN_ONEDNN_WEIGHTS = 2**16
MAX_FROZEN_COPY_BYTES = 2**31
"""The largest frozen model that gets a faster copy. Copying more would double the memory that freezing saves."""
CACHED_KERNELS = 32
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
DEFAULT_TRIM_THRESHOLD, DEFAULT_MMAP_MAX = 2**17, 2**16


@cache
def onednn_decodes_faster() -> bool:
    """Whether oneDNN, on a repacked copy of the weights, multiplies a few rows faster than MKL, as on AMD's CPUs."""
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and "AuthenticAMD" in processors.read_text()
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def onednn_is_faster() -> bool:
    """Whether oneDNN also beats MKL on large products: it is twice as fast on AMD's CPUs with AVX-512."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and onednn_decodes_faster()


class _MklProduct:
    """A linear layer's product, faster for the few rows of a decoding step.

    There MKL spends most of x W' on rearranging W. W x' is about twice as fast, and a copy of W that is rearranged
    once is faster again, which repays its making once replies are long.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, may_pack: bool) -> None:
        self._weight, self._bias, self._may_pack = weight, bias, may_pack
        self._packed: torch.Tensor | None = None
        self._calls = 0

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        weight, bias, count = self._weight, self._bias, len(rows)
        if torch.is_autocast_enabled("cpu") or count not in FEW_ROWS:
            return linear(rows, weight, bias)
        self._calls += 1
        if not (self._may_pack and self._calls > PACK_AFTER_CALLS and count <= PACKED_ROWS):
            outputs = torch.mm(weight, rows.T).T.contiguous()
            return outputs if bias is None else outputs + bias
        if self._packed is None:
            self._packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, PACKED_ROWS)
        # The copy is made for one number of rows.
        padded = rows if count == PACKED_ROWS else torch.nn.functional.pad(rows, (0, 0, 0, PACKED_ROWS - count))
        return torch.ops.mkl._mkl_linear(padded, self._packed, weight, bias, PACKED_ROWS)[:count]


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            onednn_product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            onednn_product(rows.T, inputs.reshape(len(rows), -1).T) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def onednn_product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    # oneDNN is fast on a matrix that is stored by rows or by columns, and on no other.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch's `linear`, through oneDNN where that is faster."""
    is_large = weight.numel() >= MIN_ONEDNN_WEIGHTS and inputs.numel() >= FEW_ROWS.stop * weight.shape[1]
    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if weight.is_cpu and is_large and is_float32 and onednn_is_faster():
        return _OneDnnLinear.apply(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


def _layer_forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and module.weight.is_cpu and "lora_" not in name
    }


def _frozen_bytes(layers: dict[str, torch.nn.Linear]) -> int:
    return sum(layer.weight.nbytes for layer in layers.values() if not layer.weight.requires_grad)


def speed_up_training(model: torch.nn.Module) -> None:
    if onednn_is_faster():
        for layer in _linear_layers(model).values():
            layer.forward = partial(_layer_forward, layer)  # type: ignore[method-assign]


def speed_up_decoding(
    model: torch.nn.Module, longest_reply: int, dtype: str = "float32", is_required: bool = False
) -> list[PackedLayers]:
    """Patch the linear layers for faster CPU decoding. Call `forget_weights` on each result before weights change."""
    layers, is_long = _linear_layers(model), longest_reply >= LONG_REPLY
    may_copy = is_required or _frozen_bytes(layers) <= MAX_FROZEN_COPY_BYTES
    if may_copy and ((is_long and onednn_decodes_faster()) if dtype == "float32" else can_pack(dtype)):
        return pack_layers(layers, dtype)
    if not (torch.backends.mkl.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")):
        return []
    return [PackedLayers([layer], partial(_MklProduct, may_pack=is_long and may_copy)) for layer in layers.values()]


def limit_fragmentation() -> None:
    """Keep the heap in one piece. Call it before the first thread or kernel is made."""
    _set_malloc_option(M_ARENA_MAX, 1)
    # torch and oneDNN each keep kernels for 1,024 shapes, and nearly every pass has new ones. Scattered over the
    # heap, they would keep freed blocks from being used again.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_KERNELS))


def keep_freed_memory(keep: bool = True) -> None:
    """Make glibc keep freed memory. It would return large blocks, and each new tensor would pay for fresh pages.

    Turn it off while models load: their weights would lie between the holes that converting them leaves.
    """
    _set_malloc_option(M_MMAP_MAX, 0 if keep else DEFAULT_MMAP_MAX)
    _set_malloc_option(M_TRIM_THRESHOLD, -1 if keep else DEFAULT_TRIM_THRESHOLD)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
