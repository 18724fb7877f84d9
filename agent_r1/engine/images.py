"""Running a language model on tokens among which are images, each of which is encoded once."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from agent_r1.chat.vision import Vision
from agent_r1.errors import RunError
from agent_r1.images import Image


class Cursor(NamedTuple):
    """What a sequence's earlier tokens leave to its next one."""

    shift: int = 0
    """Its position less its index. An image on a grid takes fewer positions than tokens."""
    offset: int = 0
    """How many tokens of an unfinished image came before it."""


START = Cursor()


class Layout(NamedTuple):
    """Keyed tokens, each with its place within its image and its position in time, height and width."""

    tokens: np.ndarray
    offsets: np.ndarray
    positions: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Layout"]) -> "Layout":
        return cls(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))

    def part(self, start: int, end: int | None = None) -> "Layout":
        return Layout(*(array[..., start:end] for array in self))


def image_runs(tokens: np.ndarray) -> list[tuple[int, int]]:
    """The start and the end of each run of one image's tokens."""
    edges = [0, *(np.flatnonzero(tokens[1:] != tokens[:-1]) + 1).tolist(), len(tokens)]
    return [(start, end) for start, end in zip(edges, edges[1:], strict=False) if start < end and tokens[start] < 0]


def images_in(tokens: np.ndarray) -> list[Image]:
    return [Image.with_token(token) for token in np.unique(tokens[tokens < 0]).tolist()]


class ImageEncoder:
    """A model's features of images, kept within a budget of memory. Models with the same vision weights share one.

    If `is_trained`, only the sampler's features are kept, until it calls `forget_trained`.
    """

    def __init__(self, vision: Vision, max_bytes: float, is_trained: bool, dtype: torch.dtype | None = None) -> None:
        self.vision, self.is_trained = vision, is_trained
        self._max_bytes, self._dtype = max_bytes, dtype
        self._kept: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self.encoded, self.seconds, self.is_used = 0, 0.0, False

    def lay_out(self, tokens: np.ndarray, cursor: Cursor = START, length: int = 0) -> tuple[Layout, Cursor]:
        """The layout of tokens that follow `length` others, and the cursor after them."""
        (shift, offset), offsets = cursor, np.zeros(len(tokens), np.int64)
        positions = np.tile(length + shift + np.arange(len(tokens)), (3, 1))
        for at, end in image_runs(tokens):
            view = self.vision.view(Image.with_token(int(tokens[at])))
            while at < end:
                own = np.arange(offset, min(view.placeholders, offset + end - at))
                offsets[at : at + len(own)] = own
                if view.grid:
                    corner = length + at - offset + shift
                    positions[:, at : at + len(own)] = corner + np.stack([0 * own, *np.divmod(own, view.grid[1])])
                at, offset = at + len(own), (offset + len(own)) % view.placeholders
                if view.grid and not offset:
                    positions[:, at:] += max(view.grid) - view.placeholders
                    shift += max(view.grid) - view.placeholders
        return Layout(tokens, offsets, positions), Cursor(shift, offset)

    def lay_out_tree(self, tokens: np.ndarray, depths: np.ndarray) -> Layout:
        """The layout of a tree's nodes, which are in depth-first order."""
        path, parts = tokens[:0], []
        for branch in np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(depths) != 1) + 1):
            path = np.concatenate([path[: depths[branch[0]]], tokens[branch]])
            parts.append(self.lay_out(path)[0].part(depths[branch[0]]))
        return Layout.joined(parts)

    def run(self, model: Any, layout: Layout, device: torch.device, rows: int = 1, **arguments: Any) -> Any:
        """Call the model's decoder on `rows` rows of equal length, which `layout` has end to end."""
        if self.vision.attends_both_ways and "attention_metadata" not in arguments:
            raise RunError(
                "This model takes images only on a prefix tree. Set actor_rollout_ref.model.use_prefix_tree=true."
            )
        ids = torch.as_tensor(layout.tokens, dtype=torch.long, device=device)
        embeddings = model.get_input_embeddings()(ids.clamp(min=0))
        if runs := image_runs(layout.tokens):
            features = self._features(model, images_in(layout.tokens), device)
            taken = [features[layout.tokens[start]][layout.offsets[start:end]] for start, end in runs]
            first, *deeper = torch.cat(taken).to(embeddings.dtype).unbind(1)
            embeddings = embeddings.masked_scatter((ids < 0)[:, None], first)
            if deeper:
                arguments |= {"visual_pos_masks": (ids < 0).view(rows, -1), "deepstack_visual_embeds": deeper}
        positions = torch.as_tensor(layout.positions, dtype=torch.long, device=device).view(3, rows, -1)
        return model.get_decoder()(
            inputs_embeds=embeddings.unflatten(0, (rows, -1)),
            position_ids=positions if self.vision.has_grids else positions[0],
            **arguments,
        )

    def hidden_states(
        self, model: Any, layout: Layout, device: torch.device, rows: int = 1, **more: Any
    ) -> torch.Tensor:
        return self.run(model, layout, device, rows, use_cache=False, **more).last_hidden_state.flatten(0, 1)

    def missing(self, images: Iterable[Image]) -> list[Image]:
        """Those that a pass would now have to encode."""
        return [image for image in images if not self._keeps() or image.key not in self._kept]

    def forget_trained(self) -> None:
        if self.is_trained:
            with self._lock:
                self._kept.clear()
                self._bytes = 0

    def _keeps(self) -> bool:
        return not self.is_trained or torch.is_inference_mode_enabled()

    def _features(self, model: Any, images: list[Image], device: torch.device) -> dict[int, torch.Tensor]:
        if not self._keeps():
            return {image.token: self.encode(model, image, device) for image in images}
        with self._lock:
            found = {image.token: self._kept[image.key] for image in images if image.key in self._kept}
            for image in images:
                if image.token not in found:
                    found[image.token] = self._kept[image.key] = self.encode(model, image, device)
                    self._bytes += found[image.token].nbytes
                self._kept.move_to_end(image.key)
            while self._bytes > self._max_bytes:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return found

    def encode(self, model: Any, image: Image, device: torch.device) -> torch.Tensor:
        """An image's features, shaped (tokens, layers, width). Qwen3-VL adds some to its first layers' outputs."""
        started = time.perf_counter()
        with_gradient, dtype = self.is_trained and torch.is_grad_enabled(), self._dtype
        own_dtype = torch.autocast(device.type, dtype, dtype != torch.float32) if dtype else nullcontext()
        # Outside inference mode, in which the sampler's layers may have fewer bits: training uses these features too.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient), own_dtype:
            tensors = {name: each.to(device) for name, each in self.vision.tensors(image).items()}
            output = model.base_model.get_image_features(**tensors, return_dict=True)
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            features = torch.stack([_as_rows(each) for each in layers], 1)
        self.encoded, self.is_used = self.encoded + 1, True
        self.seconds += time.perf_counter() - started
        if len(features) != (expected := self.vision.view(image).placeholders):
            raise RunError(
                f"{model.name_or_path} makes {len(features)} tokens of an image, where the prompt has {expected}. "
                "Check actor_rollout_ref.model.image_processor, and that a critic or teacher is of the policy's family."
            )
        return features


def required(encoder: ImageEncoder | None, model: Any) -> ImageEncoder:
    if encoder is None:
        raise RunError(f"{model.name_or_path} cannot take the policy's images. Choose a critic of the policy's family.")
    return encoder


def _as_rows(features: Any) -> torch.Tensor:
    return (features if torch.is_tensor(features) else torch.cat(list(features))).flatten(0, -2)


def horizons(tokens: np.ndarray) -> np.ndarray:
    """For each token the last that it sees, in a model whose image tokens see the whole of their image."""
    last = np.arange(len(tokens))
    for start, end in image_runs(tokens):
        last[start:end] = end - 1
    return last
