"""A GPU sampler's 16-bit copy of the trained linear layers, which spares each pass their casts."""

from functools import partial

import torch

from agent_r1.engine.packed_linear import Product


class SamplerCopy:
    """Cast copies of the linear weights, for inference mode. Their addresses never change, as CUDA graphs hold them."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.dtype != dtype:
                self._copies.append((layer.weight, copy := layer.weight.detach().to(dtype)))
                layer.forward = partial(_forward, layer, copy, layer.forward)  # type: ignore[method-assign]

    def refresh(self) -> None:
        for weight, copy in self._copies:
            copy.copy_(weight.detach())


def _forward(layer: torch.nn.Linear, copy: torch.Tensor, usual: Product, inputs: torch.Tensor) -> torch.Tensor:
    if torch.is_inference_mode_enabled() and torch.is_autocast_enabled(inputs.device.type):
        return torch.nn.functional.linear(inputs, copy, layer.bias)
    return usual(inputs)
