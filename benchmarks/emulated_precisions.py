"""Import this to get the numbers of bfloat16 and int8 on a processor that has no instructions for them.

Those instructions multiply their factors exactly, and add in 32 bits. A float32 product of the same factors, rounded at
its end, so differs from theirs only in how its sums round. It takes about as long as float32 does, where torch's own
fallback takes many times as long. Attention stays in float32, as on AMD's processors that have the instructions.
"""

from functools import cache, partial
from typing import Any

import torch

from agent_r1.backends.local import sampling
from agent_r1.engine import attention, cpu_tuning, packed_linear

_float_product = packed_linear._float_product
_kernels = torch.library.Library("aten", "IMPL")


def _widened(kernel: Any, keys: torch.DispatchKeySet, *factors: torch.Tensor, **scales: float) -> torch.Tensor:
    if factors[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *factors, **scales)
    return kernel.call_boxed(keys, *(factor.float() for factor in factors), **scales).bfloat16()


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: Any) -> torch.Tensor:
    return total.copy_(torch.addmm(total, left, right, **scales))


def _rounded_product(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> packed_linear.Product:
    product = _float_product(weight.to(dtype), None if bias is None else bias.to(dtype), torch.float32)
    return lambda rows: product(rows.to(dtype)).to(dtype)


def _int8_sums(
    levels: torch.Tensor, scale: float, zero: int, product: packed_linear.Product, weight_scales: torch.Tensor, *_: Any
) -> torch.Tensor:
    return product(levels.float() - zero).mul_(scale * weight_scales)


for name in ("mm", "addmm"):
    _kernels.impl(name, partial(_widened, torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
_kernels.impl("addmm_", _add_product, "CPU")
packed_linear._float_product = _rounded_product
vars(torch.ops.onednn).update(
    qlinear_prepack=lambda levels, shape: _float_product(levels, None, torch.float32), qlinear_pointwise=_int8_sums
)
packed_linear.can_pack = cpu_tuning.can_pack = sampling.can_pack = lambda dtype: True
attention.onednn_is_faster = cache(lambda: True)
