"""Running a transformers model over rows, as prefix trees or as plain rows."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from agent_r1.engine.attention import hidden_states
from agent_r1.engine.logprobs import logprobs_and_entropy
from agent_r1.engine.tree import TreeVisibility, pack
from agent_r1.model.learner import Row

Outputs = dict[str, torch.Tensor]


@dataclass
class Network:
    """A causal model and how to run it. With a `value_head` it gives values in place of log-probs."""

    model: Any
    uses_tree: bool
    max_tokens: int
    temperature: float = 1.0
    dtype: torch.dtype = torch.float32
    value_head: torch.nn.Linear | None = None
    tokens_computed: int = 0

    @property
    def device(self) -> torch.device:
        return self.model.device

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype=self.dtype, enabled=self.dtype != torch.float32)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        head = self.value_head.named_parameters("value_head") if self.value_head else []
        return {name: weight for name, weight in [*self.model.named_parameters(), *head] if weight.requires_grad}

    def micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Outputs]]:
        """The indices of some rows, and the outputs at their targets, end to end; until every row has had its turn."""
        inputs = [row.tokens[: row.targets[-1]] for row in rows]
        return self._trees(rows, inputs) if self.uses_tree else self._plain_rows(rows, inputs)

    def _trees(self, rows: Sequence[Row], inputs: list[np.ndarray]) -> Iterator[tuple[list[int], Outputs]]:
        for tree in pack(inputs, self.max_tokens):
            self.tokens_computed += len(tree.tokens)
            predictors = np.concatenate([path[rows[index].targets - 1] for index, path in tree.paths.items()])
            nodes, sources = map(self._tensor, np.unique(predictors, return_inverse=True))
            with self.autocast():
                visibility = TreeVisibility(tree, self.device)
                hidden = hidden_states(self.model.base_model, tree.tokens, tree.positions, visibility)
                outputs = self._read_out(hidden.index_select(0, nodes), sources, [rows[i] for i in tree.paths])
            yield list(tree.paths), outputs

    def _read_out(self, hidden: torch.Tensor, sources: torch.Tensor, rows: list[Row]) -> Outputs:
        if self.value_head is not None:
            return {"values": self.value_head(hidden)[:, 0].float().index_select(0, sources)}
        head = self.model.get_output_embeddings()
        logprobs, entropy = logprobs_and_entropy(hidden, head, sources, self._target_tokens(rows), self.temperature)
        return {"logprobs": logprobs, "entropy": entropy}

    def _plain_rows(self, rows: Sequence[Row], inputs: list[np.ndarray]) -> Iterator[tuple[list[int], Outputs]]:
        # One row at a time: padding is not neutral in every architecture that ends up here.
        for index, (row, tokens) in enumerate(zip(rows, inputs, strict=True)):
            self.tokens_computed += len(tokens)
            with self.autocast():
                outputs = self._plain_row(row, self._tensor(tokens)[None])
            yield [index], outputs

    def _plain_row(self, row: Row, input_ids: torch.Tensor) -> Outputs:
        from_end = self._tensor(row.targets - row.targets[-1] - 1)
        if self.value_head is not None:
            hidden = self.model.base_model(input_ids=input_ids, use_cache=False).last_hidden_state[0]
            return {"values": self.value_head(hidden[from_end])[:, 0].float()}
        kept = int(row.targets[-1] - row.targets[0]) + 1
        logits = self.model(input_ids=input_ids, use_cache=False, logits_to_keep=kept).logits[0, from_end]
        log_p = (logits.float() / self.temperature).log_softmax(-1)
        logprobs = log_p.gather(1, self._target_tokens([row])[:, None])[:, 0]
        return {"logprobs": logprobs, "entropy": -(log_p.exp() * log_p).sum(-1)}

    def _target_tokens(self, rows: list[Row]) -> torch.Tensor:
        return self._tensor(np.concatenate([row.tokens[row.targets] for row in rows]))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self.device)

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[np.ndarray]:
        name = "logprobs" if self.value_head is None else "values"
        scores: dict[int, np.ndarray] = {}
        for members, outputs in self.micro_batches(rows):
            ends = np.cumsum([len(rows[index].targets) for index in members])
            scores.update(zip(members, np.split(outputs[name].cpu().numpy(), ends[:-1]), strict=True))
        return [scores[index] for index in range(len(rows))]
