"""Two fixes for slow spots of torch on x86 CPUs. Neither changes a result beyond rounding."""

import ctypes
import platform
from types import MethodType

import torch

FEW_ROWS = range(5, 49)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
HEAP_BLOCK_BYTES = 64 * 2**20


def speed_up_decoding(model: torch.nn.Module) -> None:
    """For the few rows of a decoding step, MKL computes W x' about twice as fast as x W'."""
    if torch.backends.mkl.is_available():
        for module in model.modules():
            if type(module) is torch.nn.Linear and module.weight.is_cpu:
                module.forward = MethodType(_linear, module)  # type: ignore[method-assign]


def _linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_inference_mode_enabled() or inputs.numel() // layer.in_features not in FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = torch.mm(layer.weight, inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], -1)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and each new tensor then pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, HEAP_BLOCK_BYTES)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
