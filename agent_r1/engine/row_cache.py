"""Rows on the model's own kind of cache, and how to take such a cache apart and put it together."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from agent_r1.engine.images import START, Cursor, Layout
from agent_r1.engine.logprobs import Head
from agent_r1.engine.model_runner import ModelRunner

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What models call their cache, by architecture and transformers release."""
PER_TOKEN, PER_ROW = ("keys", "values"), ("conv_states", "recurrent_states")
KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


@dataclass(eq=False)
class RowCache:
    """A transformers cache with its rows' lengths.

    The keys and values of shorter rows are padded on the left. Inputs never are: a recurrent state would take that in.
    """

    lengths: list[int]
    cache: Any = None
    cursors: list[Cursor] | None = None
    """Where each row stands among its images, if the model takes any."""

    def advance(self, runner: ModelRunner, tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """Add equally many tokens to each row, and return the logits that follow."""
        model_class: Any = type(runner.model)
        device, new, parameters = runner.device, len(tokens[0]), _parameters(model_class)
        name = next((name for name in CACHE_NAMES if name in parameters), "")
        inputs = {} if self.cache is None else {name: self.cache}
        lengths, width = torch.tensor(self.lengths, device=device)[:, None], max(self.lengths)
        if min(self.lengths) < width and self._tensors(PER_TOKEN):
            inputs["attention_mask"] = (torch.arange(width + new, device=device) >= width - lengths).long()
            if "position_ids" in parameters:
                inputs["position_ids"] = lengths + torch.arange(new, device=device)
        cursors = self.cursors if self.cursors and self.cache is not None else [START] * len(tokens)
        if runner.images and (set(cursors) != {START} or min(map(min, tokens)) < 0):
            found = list(map(runner.images.lay_out, np.array(tokens), cursors, self.lengths))
            inputs.pop("position_ids", None)
            layout, cursors = Layout.joined([each for each, _ in found]), [cursor for _, cursor in found]
            output = runner.images.run(runner.model, layout, device, len(tokens), use_cache=True, **inputs)
            logits = Head(runner.model)(output.last_hidden_state[:, -1])
        else:
            input_ids = torch.tensor(tokens, device=device)
            output = runner.model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **inputs)
            logits = output.logits[:, -1]
        self.cache, self.cursors = getattr(output, name, None), cursors
        self.lengths = [length + new for length in self.lengths]
        return logits

    def is_understood(self) -> bool:
        layers = getattr(self.cache, "layers", None) or [None]
        return {type(layer).__name__ for layer in layers} <= KNOWN_LAYERS

    def nbytes(self, names: Sequence[str] = PER_TOKEN + PER_ROW) -> int:
        return sum(tensor.nbytes for tensor in self._tensors(names))

    def _tensors(self, names: Sequence[str]) -> list[torch.Tensor]:
        held = [getattr(layer, name, None) for layer in self.cache.layers for name in names]
        parts = [part for each in held for part in (each.values() if isinstance(each, dict) else [each])]
        return [part for part in parts if part is not None and part.numel()]


State = tuple[RowCache, int]
"""One row of a cache."""


@cache
def _parameters(model_class: Any) -> set[str]:
    return set(inspect.signature(model_class.forward).parameters)


def gather(states: Sequence[State]) -> RowCache:
    """A copy of these rows, as one cache."""
    lengths = [source.lengths[row] for source, row in states]
    sources: list[Any] = []
    slices: list[slice] = []
    for source, row in states:
        if sources and sources[-1] is source.cache and slices[-1].stop == row:
            slices[-1] = slice(slices[-1].start, row + 1)
        else:
            sources.append(source.cache)
            slices.append(slice(row, row + 1))
    joined = copy.copy(sources[0])
    joined.layers = [copy.copy(layer) for layer in joined.layers]
    for index, layer in enumerate(joined.layers):
        for name in vars(layer):
            parts = [getattr(source.layers[index], name) for source in sources]
            setattr(layer, name, _join(name, parts, slices, max(lengths)))
    return RowCache(lengths, joined, [source.cursors[row] if source.cursors else START for source, row in states])


def _join(name: str, parts: list[Any], slices: list[slice], width: int) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _join(name, [part[key] for part in parts], slices, width) for key in first}
    if name.startswith("cumulative_length"):
        return torch.full_like(first, width) if torch.is_tensor(first) else width
    if name not in PER_TOKEN + PER_ROW or first is None or not first.numel():
        return first
    parts = [part[rows] for part, rows in zip(parts, slices, strict=True)]
    if name in PER_TOKEN:
        kept = min(width, max(part.shape[-2] for part in parts))
        # Negative padding cuts off what only the rows that have left were using.
        parts = [torch.nn.functional.pad(part, (0, 0, kept - part.shape[-2], 0)) for part in parts]
    return torch.cat(parts)
