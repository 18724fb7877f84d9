"""Copies of linear layers for sampling on a CPU: laid out for its libraries, in float32, bfloat16 or int8."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""The sibling layers that take the same inputs, and so share one matmul."""
USUAL_ROWS = 16
Product = Callable[[torch.Tensor], torch.Tensor]
Pack = Callable[[torch.Tensor, torch.Tensor | None], Product]
"""A function that packs a weight and a bias, and returns their product as a function of the input rows."""


def can_pack(dtype: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    # Without VNNI, the sums of int8 products overflow.
    return torch.cpu._is_vnni_supported() if dtype == "int8" else torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _float_product(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), USUAL_ROWS)
    bias = None if bias is None else bias.to(dtype)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows.to(dtype).contiguous(), packed, bias, "none", [], "")


def _int8_scales(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.abs().amax(1, keepdim=True).clamp_(min=1e-20).div_(127)


def _int8_product(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    """A layer's product in int8. Each weight row and input row has its own scale, so requests stay independent."""
    scales = _int8_scales(weight := weight.float())
    packed = torch.ops.onednn.qlinear_prepack((weight / scales).round_().to(torch.int8), [USUAL_ROWS, weight.shape[1]])
    weights = packed, scales.flatten(), torch.zeros(len(weight), dtype=torch.long)

    def product(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.float()
        row_scales = _int8_scales(rows)
        # Unsigned, around 128: oneDNN takes hundreds of times as long on signed inputs.
        levels = (rows / row_scales).add_(128.5).to(torch.uint8).contiguous()
        sums = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums.mul_(row_scales) if bias is None else sums.mul_(row_scales).add_(bias)

    return product


class PackedLayers:
    """Linear layers that, in inference mode, share one product on a packed copy of their weights, made on first use."""

    def __init__(self, layers: Sequence[torch.nn.Linear], pack: Pack) -> None:
        self._layers = layers
        self._make_product = pack
        self._sizes = [layer.out_features for layer in layers]
        for index, layer in enumerate(layers):
            layer.forward = partial(self._forward, index, layer.forward)  # type: ignore[method-assign]
        self.forget_weights()

    def forget_weights(self) -> None:
        self._product: Product | None = None
        self._inputs: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def _forward(self, index: int, unpacked: Product, inputs: torch.Tensor) -> torch.Tensor:
        if not torch.is_inference_mode_enabled() or not inputs.numel():
            return unpacked(inputs)
        if inputs is not self._inputs or index not in self._unclaimed:
            self._product = self._product or self._pack()
            outputs = self._product(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
            parts = outputs.split(self._sizes, -1) if len(self._sizes) > 1 else [outputs]
            self._inputs, self._unclaimed = inputs, dict(enumerate(parts))
        outputs = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._inputs = None
        return (outputs if torch.is_autocast_enabled("cpu") else outputs.float()).contiguous()

    def _pack(self) -> Product:
        weights = [layer.weight.detach() for layer in self._layers]
        weight, bias = weights[0] if len(weights) == 1 else torch.cat(weights), None
        if any(layer.bias is not None for layer in self._layers):
            bias = torch.cat(
                [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in self._layers]
            )
        return self._make_product(weight, bias)


def pack_layers(layers: dict[str, torch.nn.Linear], dtype: str) -> list[PackedLayers]:
    groups = defaultdict(list)
    for name, layer in layers.items():
        parent, _, own = name.removesuffix(".base_layer").rpartition(".")
        groups[parent, layer.in_features, next((group for group in FUSED if own in group), own)].append(layer)
    pack: Pack = _int8_product if dtype == "int8" else partial(_float_product, dtype=getattr(torch, dtype))
    return [PackedLayers(group, pack) for group in groups.values()]
