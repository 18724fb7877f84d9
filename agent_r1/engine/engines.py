"""The sampling engine's interface, and the engine that samples on a prefix tree."""

import importlib.util
import sys
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Protocol

import numpy as np
import torch

from agent_r1.engine.drafter import Context, Drafter
from agent_r1.engine.drawing import Draw, draw
from agent_r1.engine.images import Layout, horizons, required
from agent_r1.engine.kv_pool import BothWaysAttention, Entry, KVPool, MaskedForwardRunner, PoolAttention
from agent_r1.engine.logprobs import Head
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import rope_switch
from agent_r1.engine.prefix_cache import Node, PrefixCache
from agent_r1.engine.request import Request


class Engine(Protocol):
    capacity: int
    """The most tokens that one request may span."""
    tokens_computed: int
    passes: int

    def admit(self, request: Request) -> bool:
        """Take the request, if there is room to finish it."""

    def remove(self, request: Request) -> None: ...

    def step(self) -> None: ...

    def clear(self) -> None:
        """Forget all requests and everything computed."""


class ForwardRunner(Protocol):
    pool: KVPool

    def run(self, entries: list[Entry], tokens: list[int], positions: list[int]) -> None:
        """Write the keys, values and final hidden states of the entries' new tokens to the pool."""

    def make_room(self, entries: list[Entry]) -> None: ...

    def clear(self) -> None: ...


def _make_forward_runner(runner: ModelRunner, capacity: int) -> ForwardRunner:
    if runner.device.type == "cuda" and importlib.util.find_spec("triton"):
        from agent_r1.engine.cuda_runner import CudaForwardRunner

        return CudaForwardRunner(runner, capacity)
    return MaskedForwardRunner(runner, capacity)


@dataclass
class _Path:
    """A request's path through the prefix cache."""

    node: Node
    slots: np.ndarray
    promised: int
    """The number of slots that are still reserved for the request."""
    is_long: bool
    length: int = 0
    draft: list[Node] = field(default_factory=list)
    """The guesses that follow `node`, which are held for one step."""
    context: Context = field(default_factory=Context)
    layout: Layout | None = None
    """That of its prompt, if this has images."""
    shift: int = 0

    def layout_of(self, tokens: list[int], end: int) -> Layout:
        """The layout of its tokens that end at `end`."""
        start = end - len(tokens)
        shown = [self.layout.part(start, end)] if self.layout else []
        known = len(shown[0].tokens) if shown else 0
        positions = np.tile(self.shift + np.arange(start + known, end), (3, 1))
        return Layout.joined([*shown, Layout(np.array(tokens[known:], np.int64), 0 * positions[0], positions)])


class TreeEngine:
    """An engine that takes one forward pass per step, over the prompt and reply tokens not yet in its prefix cache.

    A pass also takes guesses at the next tokens, as further nodes. Each position is drawn with the request's own random
    number, and a guess counts only while it equals the draw, so the reply is the one that it would be without guesses.
    """

    def __init__(self, runner: ModelRunner, capacity: int, drafts: bool = True) -> None:
        self.drafter = Drafter(runner.device.type) if drafts else None
        self._runner = runner
        self.capacity = capacity
        self.tokens_computed = self.passes = 0
        self._switch = rope_switch(runner.model.config) or sys.maxsize
        self._forward = _make_forward_runner(runner, capacity)
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self.capacity)
        self._forward.clear()
        if self._runner.images:
            self._runner.images.forget_trained()
        self._paths: dict[Request, _Path] = {}
        self._promised = 0
        if self.drafter:
            self.drafter.fade()

    def admit(self, request: Request) -> bool:
        # Room is promised for the longest reply, so a request that has started never has to give way.
        is_long = len(request.tokens) > self._switch
        may_start_over = not is_long and request.max_length > self._switch + 1
        room = request.max_length + (self._switch if may_start_over else 0)
        if self._paths and self._cache.held + self._promised + room > self.capacity:
            return False
        slots = np.empty(request.max_length, dtype=np.int64)
        path = self._paths[request] = _Path(self._cache.roots[is_long], slots, room, is_long)
        if (images := self._runner.images) and min(request.tokens) < 0:
            path.layout, (path.shift, _) = images.lay_out(np.array(request.tokens))
        self._promised += room
        self._extend(request, path, max_new=0)
        return True

    def remove(self, request: Request) -> None:
        path = self._paths.pop(request)
        self._promised -= path.promised
        self._cache.release(path.node)

    @torch.inference_mode()
    def step(self) -> None:
        for request, path in self._paths.items():
            if len(request.tokens) > self._switch and not path.is_long:
                # All its positions are now encoded differently, so what it has computed is of no use.
                self._cache.release(path.node)
                path.node, path.length, path.is_long = self._cache.roots[True], 0, True
        with self._runner.autocast():
            for is_long in {path.is_long for path in self._paths.values()}:
                self._compute_new_tokens(is_long)
            self._draw()

    def _extend(self, request: Request, path: _Path, max_new: int) -> int:
        """Follow the request's tokens through the cache, adding up to `max_new` nodes; return how many were added."""
        added = 0
        for token in request.tokens[path.length :]:
            node = path.node.children.get(token)
            if node is None:
                # The tokens of an image may see its later ones, so a pass takes all that it has begun.
                if added >= max_new and not (added and token < 0 and token == path.node.token):
                    break
                node = self._cache.add(path.node, token)
                added += 1
            self._cache.hold(node)
            path.node, path.slots[path.length] = node, node.slot
            path.length += 1
            path.promised -= 1
            self._promised -= 1
        return added

    def _compute_new_tokens(self, is_long: bool) -> None:
        entries: list[Entry] = []
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[_Path] = []
        rows = len({(path.node, request.tokens[-1]) for request, path in self._paths.items()})
        # Those that decode go first: attention reads their paths in another way than those of prompts.
        for request, path in sorted(self._paths.items(), key=lambda pair: len(pair[0].tokens) - pair[1].length > 1):
            if path.is_long != is_long:
                continue
            budget = max(0, self._runner.max_tokens - len(tokens))
            if is_long and not entries:
                # The model chooses its encoding by the last position that a pass reaches.
                budget = max(budget, self._switch + 1 - path.length)
            added = self._extend(request, path, budget)
            added += self._add_draft(request, path, rows, budget - added)
            if added:
                end = path.length + len(path.draft)
                entries.append((path.slots[:end], added))
                tokens += [*request.tokens[end - added : path.length], *(node.token for node in path.draft[-added:])]
                positions += range(path.shift + end - added, path.shift + end)
                owners.append(path)
        if entries:
            if any(
                path.layout and len(slots) - new < len(path.layout.tokens)
                for path, (slots, new) in zip(owners, entries, strict=True)
            ):
                self._run_with_images(entries, tokens, owners)
            else:
                self._forward.run(entries, tokens, positions)
            self.tokens_computed += len(tokens)
            self.passes += 1

    def _run_with_images(self, entries: list[Entry], tokens: list[int], owners: list[_Path]) -> None:
        remaining, runner, pool = iter(tokens), self._runner, self._forward.pool
        parts = [
            path.layout_of(list(islice(remaining, new)), len(slots))
            for path, (slots, new) in zip(owners, entries, strict=True)
        ]
        images = required(runner.images, runner.model)
        self._forward.make_room(entries)
        attention: PoolAttention = PoolAttention(pool, entries, runner)
        if images.vision.attends_both_ways:
            attention = BothWaysAttention(pool, entries, runner, [horizons(part.tokens) for part in parts])
        hidden = images.hidden_states(runner.model, Layout.joined(parts), runner.device, attention_metadata=attention)
        pool.write("hidden", attention.slots, hidden)

    def _add_draft(self, request: Request, path: _Path, rows: int, budget: int) -> int:
        """Hold a node for each guess, and return how many of those are new."""
        if self.drafter is None or path.length < len(request.tokens):
            return 0
        # The last token of a reply needs no row, and no guess may reach the next position encoding.
        last = request.max_length - 1 if path.is_long else min(request.max_length - 1, self._switch)
        most, node, added = max(0, min(budget, last - path.length)), path.node, 0
        for token in self.drafter.draft(request, path.context, self.drafter.least_chance(rows), most):
            added += token not in node.children
            node = node.children.get(token) or self._cache.add(node, token)
            self._cache.hold(node)
            path.slots[path.length + len(path.draft)] = node.slot
            path.draft.append(node)
        return added

    def _draw(self) -> None:
        ready = {request: path for request, path in self._paths.items() if path.length == len(request.tokens)}
        draws = [
            Draw(node.slot, request, ahead)
            for request, path in ready.items()
            for ahead, node in enumerate([path.node, *path.draft])
        ]
        head, pool = Head(self._runner.model), self._forward.pool
        drawn = iter(
            draw(draws, lambda slots: head(pool["hidden"][slots]), head.linear.out_features, self._runner.device)
        )
        for request, path in ready.items():
            own = list(islice(drawn, 1 + len(path.draft)))
            for (token, logprob), guess in zip_longest(own, path.draft):
                request.append(token, logprob)
                if request.finish_reason or guess is None or guess.token != token:
                    break
            if self.drafter:
                self.drafter.learn(request, path.context)
            self._extend(request, path, max_new=0)
        for path in ready.values():
            self._cache.release_draft(path.draft)
            path.draft = []
