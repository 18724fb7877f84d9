"""Running a transformers model over rows, as prefix trees or as chains."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.chains import chain_members, chains
from agent_r1.engine.equivalence_check import failure, plain_scores, probe_rows
from agent_r1.engine.images import ImageEncoder, Layout, required
from agent_r1.engine.model_traits import rope_switch
from agent_r1.engine.tree import tree_members
from agent_r1.engine.tree_pass import Outputs, TreeBatch, inputs_of, labels_of, read_out
from agent_r1.errors import Notify, RunError

T = TypeVar("T")
SMALLEST_PASS = 64
LESS_MEMORY = (
    "\nSet actor_rollout_ref.model.lora_rank or enable_gradient_checkpointing, or lower "
    "actor_rollout_ref.rollout.cache_gb or data.max_prompt_length."
)


@dataclass
class ModelRunner:
    """A causal model and how to run it. With a `value_head` it gives values in place of log-probs."""

    model: Any
    uses_tree: bool
    max_tokens: int
    temperature: float = 1.0
    dtype: torch.dtype = torch.float32
    value_head: torch.nn.Module | None = None
    tokens_computed: int = 0
    notify: Notify = print
    images: ImageEncoder | None = None

    @property
    def device(self) -> torch.device:
        return self.model.device

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype=self.dtype, enabled=self.dtype != torch.float32)

    def keeping_casts(self) -> AbstractContextManager[Any]:
        """A context that keeps CPU autocast's weight casts between passes. The weights must not change within it."""
        return torch.autocast("cpu", enabled=False) if self.device.type == "cpu" else nullcontext()

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        head = self.value_head.named_parameters("value_head") if self.value_head else []
        return {name: weight for name, weight in [*self.model.named_parameters(), *head] if weight.requires_grad}

    def micro_batches(self, rows: Sequence[TrainingSample]) -> Iterator[tuple[list[int], Outputs]]:
        """Run the rows a micro-batch at a time, and yield its rows' indices and their targets' outputs, end to end."""
        if self.uses_tree:
            batches, run = tree_members(inputs_of(rows), self.max_tokens), self._on_tree
        elif self._batches_chains:
            batches, run = chain_members(inputs_of(rows), self.max_tokens), self._on_chains
        else:
            batches, run = chains(inputs_of(rows)), self._on_one_chain
        for members in batches:
            with self.autocast():
                outputs = self._across_rope_switch(run, [rows[index] for index in members])
            yield members, outputs

    def _across_rope_switch(
        self, run: Callable[[list[TrainingSample]], Outputs], rows: list[TrainingSample]
    ) -> Outputs:
        """Run the targets before and after the LongRoPE switch apart, so each has the encoding it was sampled with."""
        switch = rope_switch(self.model.config) or sys.maxsize
        is_late = np.concatenate([row.targets > switch for row in rows])
        if is_late.all() or not is_late.any():
            return run(rows)
        early = run(
            [replace(row, targets=row.targets[row.targets <= switch]) for row in rows if row.targets[0] <= switch]
        )
        late = run(
            [replace(row, targets=row.targets[row.targets > switch]) for row in rows if row.targets[-1] > switch]
        )
        order = self._tensor(is_late.argsort(kind="stable").argsort())
        return {name: torch.cat([early[name], late[name]])[order] for name in early}

    def _on_tree(self, rows: list[TrainingSample]) -> Outputs:
        tree = TreeBatch.of(rows)
        self.tokens_computed += len(tree.tokens)
        hidden = tree.hidden_states(self.model, self.device, self.images)
        return read_out(self.model, hidden, tree.predictors, tree.labels, self.temperature, self.value_head)

    def _on_chains(self, rows: list[TrainingSample]) -> Outputs:
        """Run the rows as one batch of chains, padded on the right, where no real token sees the padding."""
        inputs = inputs_of(rows)
        found, width = list(chains(inputs)), max(map(len, inputs))
        leaves = [inputs[chain[-1]] for chain in found]
        self.tokens_computed += sum(map(len, leaves))
        padded = np.stack([np.pad(leaf, (0, width - len(leaf)), "edge") for leaf in leaves])
        if padded.min() < 0:
            images = required(self.images, self.model)
            layout = Layout.joined([images.lay_out(row)[0] for row in padded])
            hidden = images.hidden_states(self.model, layout, self.device, len(padded))
        else:
            output = self.model.base_model(input_ids=self._tensor(padded), use_cache=False)
            hidden = output.last_hidden_state.flatten(0, 1)
        starts = {index: number * width for number, chain in enumerate(found) for index in chain}
        predictors = np.concatenate([starts[index] + row.targets - 1 for index, row in enumerate(rows)])
        return read_out(self.model, hidden, predictors, labels_of(rows), self.temperature, self.value_head)

    @cached_property
    def _batches_chains(self) -> bool:
        """Whether chains can share a batch: not if padding disturbs the model, or it alters logits in unknown ways."""
        rows, trial = probe_rows(self.model), ModelRunner(self.model, False, self.max_tokens)

        def gap() -> float:
            return np.abs(trial._on_chains(rows)["logprobs"].cpu().numpy() - plain_scores(self.model, rows)).max()

        return failure(self.model, gap) is None

    def _on_one_chain(self, rows: list[TrainingSample]) -> Outputs:
        tokens = max(inputs_of(rows), key=len)
        if self.value_head is not None or tokens.min() < 0:
            return self._on_chains(rows)
        self.tokens_computed += len(tokens)
        from_end = np.concatenate([row.targets for row in rows]) - len(tokens) - 1
        output = self.model(input_ids=self._tensor(tokens)[None], use_cache=False, logits_to_keep=-int(from_end.min()))
        log_p = (output.logits[0, self._tensor(from_end)].float() / self.temperature).log_softmax(-1)
        logprobs = log_p.gather(1, self._tensor(labels_of(rows))[:, None])[:, 0]
        return {"logprobs": logprobs, "entropy": -(log_p.exp() * log_p).sum(-1)}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self.device)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Run `work`. Each time that it runs out of memory, halve the tokens per pass for good, and try again."""
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                cause = str(error)
            # Outside the handler, whose traceback holds the activations.
            gc.collect()
            torch.cuda.empty_cache()
            if self.max_tokens <= SMALLEST_PASS:
                raise RunError(
                    f"Out of memory, even with passes of {self.max_tokens} tokens: {cause:.300}{LESS_MEMORY}"
                )
            self.max_tokens //= 2
            self.notify(f"Out of memory. Trying again with actor.ppo_max_token_len_per_gpu={self.max_tokens}.")

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        with self.keeping_casts():
            return self.within_memory(lambda: self._score(rows))

    @torch.no_grad()
    def _score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        name = "logprobs" if self.value_head is None else "values"
        scores: dict[int, np.ndarray] = {}
        for members, outputs in self.micro_batches(rows):
            ends = np.cumsum([len(rows[index].targets) for index in members])
            scores.update(zip(members, np.split(outputs[name].cpu().numpy(), ends[:-1]), strict=True))
        return [scores[index] for index in range(len(rows))]
