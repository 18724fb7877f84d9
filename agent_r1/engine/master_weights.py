"""Float32 master weights that learn under bfloat16 from the first update.

A published weight is a bfloat16 value, so it lies in the middle of its rounding interval, and no forward pass sees an
update until half of that interval is crossed. Spread evenly over their intervals, the weights round to the same values,
and an update of a hundredth of an interval moves a hundredth of them: on average, the model sees all of it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

LOW_BITS = 0xFFFF
"""The mask of the bits of a float32 that a bfloat16 lacks."""
GOLDEN_STEP = 40503
"""2**16 over the golden ratio. Its multiples cover the interval evenly, in any stretch of a tensor."""
EXPONENT_BITS = 0x7F800000


def spread(weights: Iterable[torch.Tensor]) -> None:
    """Spread each tensor that holds only bfloat16 values over their rounding intervals, in place. Others stay."""
    for bits in map(_bits, weights):
        if not (bits & LOW_BITS).any():
            bits += _offsets(bits)


@contextmanager
def untrained_as_published(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Temporarily restore the published values of the tensors that no update has changed, for saving."""
    untrained = [weight for weight in weights if _is_untrained(_bits(weight))]
    for weight in untrained:
        weight.detach().copy_(weight.detach().bfloat16())
    try:
        yield
    finally:
        spread(untrained)


def _is_untrained(bits: torch.Tensor) -> bool:
    # Its first values nearly always tell, and spare a pass over the whole.
    return not any(((part - _offsets(part)) & LOW_BITS).any() for part in (bits[:64], bits))


def _bits(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().view(-1).view(torch.int32)


def _offsets(bits: torch.Tensor) -> torch.Tensor:
    offsets = torch.arange(len(bits), dtype=torch.int32, device=bits.device).mul_(GOLDEN_STEP).bitwise_and_(LOW_BITS)
    # Short of the interval's ends, which round either way. Zero has no interval, and feels any update.
    return offsets.sub_(2**15).clamp_(min=1 - 2**15).mul_((bits & EXPONENT_BITS) != 0)


def cast_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """The trained weights that only ever act as bfloat16 under autocast."""
    looked_up = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    layers = (
        module for name, module in model.named_modules() if type(module) is torch.nn.Linear and "lora_" not in name
    )
    return [layer.weight for layer in layers if layer.weight.requires_grad and id(layer.weight) not in looked_up]
