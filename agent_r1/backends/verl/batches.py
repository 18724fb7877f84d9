"""Converting a rank's rows to verl's batch format, and verl's outputs to what our losses take."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from verl.utils.tensordict_utils import get_tensordict

from agent_r1.backends.merging import MergedRow
from agent_r1.backends.protocols.learner import Loss, TokenBatch
from agent_r1.backends.verl.rows import COLUMNS, TreeRow, filled

OUR_NAMES = {"log_probs": "logprobs", "entropy": "entropy", "values": "values"}


class Batch:
    """One rank's rows as a verl batch.

    A pass takes one tree, or `micro_batch_size` sequences, or without that as many as its token budget holds.
    """

    def __init__(self, rows: Sequence[MergedRow], micro_batch_size: int | None, **metadata: Any) -> None:
        are_trees = isinstance(rows[0], TreeRow)
        # An output at position t of a sequence is about token t + 1. A tree's outputs line up with its labels.
        self._shift = 0 if are_trees else 1
        micro_batch_size = 1 if are_trees else micro_batch_size
        self._rows = filled(rows, micro_batch_size or 1)
        if are_trees:
            trees = [row.tree for row in self._rows if isinstance(row, TreeRow)]
            columns = {name: [getattr(tree, own) for tree in trees] for name, own in COLUMNS.items()}
        else:
            tokens = [row.tokens for row in self._rows]
            columns = {"input_ids": tokens, "position_ids": [np.arange(len(each)) for each in tokens]}
        tensors = {
            **{name: _jagged(arrays) for name, arrays in columns.items()},
            # verl only sums this, for losses of its own.
            "loss_mask": torch.ones(len(self._rows)),
            "row_number": torch.arange(len(self._rows)),
        }
        sizes = {"use_dynamic_bsz": micro_batch_size is None, "micro_batch_size_per_gpu": micro_batch_size}
        self.data = get_tensordict(tensors, sizes | metadata)
        self.metrics: dict[str, float] = defaultdict(float)

    def scores(self, output: torch.Tensor) -> dict[int, np.ndarray]:
        """The outputs at each step's targets, by the step's index."""
        return {
            index: values.float().numpy()[step.targets - self._shift]
            for row, values in zip(self._rows, output.unbind(), strict=True)
            for index, step in row.steps.items()
        }

    def loss_function(self, loss: Loss) -> Any:
        """Wrap `loss` for verl to call per micro-batch. This rank's shares of loss and metrics add up in `metrics`."""

        def micro_batch_loss(model_output: Any, data: Any, dp_group: Any = None) -> tuple[torch.Tensor, dict[str, Any]]:
            outputs = {ours: model_output[name].values() for name, ours in OUR_NAMES.items() if name in model_output}
            rows = [self._rows[number] for number in data["row_number"].tolist()]
            steps = [step for row in rows for step in row.steps.values()]
            if not steps:
                # The backward pass still runs, because the other ranks wait for this one's gradients.
                return next(iter(outputs.values()))[:0].sum(), {}
            starts = np.cumsum([0, *(len(row.tokens) for row in rows[:-1])])
            places = [
                at + step.targets - self._shift
                for at, row in zip(starts, rows, strict=True)
                for step in row.steps.values()
            ]
            chosen = torch.from_numpy(np.concatenate(places)).to(data["row_number"].device)
            share, metrics = loss(TokenBatch.of(steps, {name: each[chosen].float() for name, each in outputs.items()}))
            for name, value in {"loss": share, **metrics}.items():
                self.metrics[name] += value.item()
            # FSDP averages the ranks' gradients, and the shares must add up.
            return share * data["dp_size"], {}

        return micro_batch_loss


def _jagged(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.nested.as_nested_tensor([torch.tensor(row, dtype=torch.long) for row in rows], layout=torch.jagged)
