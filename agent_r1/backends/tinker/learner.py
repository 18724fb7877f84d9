"""Tinker's learner, which trains any loss on the service's log-probs.

The loss is computed here, from a forward pass. Its derivative by each log-prob goes back as the weights of a
cross-entropy, whose gradient is then the loss's own. The SDK's `forward_backward_custom` does the same, but it could
not leave out the backward pass after a loss that is not finite, and the service cannot drop a gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import tinker
import torch

from agent_r1.backends.merging import MergedRow, merge
from agent_r1.backends.protocols.learner import Loss, TokenBatch, TrainingSample, UpdateResult
from agent_r1.backends.tinker.service import Service
from agent_r1.config.schema import Config
from agent_r1.errors import RunError

TORCH_ADAM_EPS = 1e-8
GRAD_NORM_METRIC = "unclipped_grad_l2:mean"


class TinkerLearner:
    def __init__(self, service: Service, config: Config, notify: Callable[[str], None]) -> None:
        self._service = service
        self._config = config
        self._notify = notify
        self._said_no_norm = False
        self.updates = 0
        self.tokens_computed = 0

    @cached_property
    def client(self) -> tinker.TrainingClient:
        """The training client, made on first use, since a resumed run sets its own."""
        model = self._config.actor_rollout_ref.model
        created = self._service.client.create_lora_training_client(
            model.path, model.lora_rank, seed=self._config.trainer.seed, train_unembed=False
        )
        return self._service.wait("creating the adapter", created, "Check actor_rollout_ref.model.lora_rank and path.")

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        merged = merge(rows, with_last_target=True)
        logprobs = self._forward(merged)
        return [logprobs[places] for places in target_places(merged)]

    def update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        if not rows:
            # Rows without loss are left out as an optimisation only, so momentum and decay still take their step.
            return UpdateResult(0.0, self._step([_datum(np.zeros(2), np.zeros(1))], lr), {})
        merged = merge(rows, with_last_target=True)
        logprobs = torch.from_numpy(self._forward(merged)).requires_grad_()
        chosen = logprobs[torch.from_numpy(np.concatenate(target_places(merged)))]
        total, shares = loss(TokenBatch.of(rows, {"logprobs": chosen, "entropy_estimate": entropy_estimate(chosen)}))
        (slopes,) = torch.autograd.grad(total, logprobs)
        metrics = {name: value.item() for name, value in shares.items()}
        if not slopes.isfinite().all():
            return UpdateResult(total.item(), math.nan, metrics)
        weights = (-slopes).split([len(row.tokens) - 1 for row in merged])
        data = [_datum(row.tokens, own.numpy()) for row, own in zip(merged, weights, strict=True)]
        return UpdateResult(total.item(), self._step(data, lr), metrics)

    def _forward(self, merged: Sequence[MergedRow]) -> np.ndarray:
        """The log-probs of each sequence's tokens but its first, end to end."""
        data = [_datum(row.tokens, np.zeros(len(row.tokens) - 1)) for row in merged]
        self.tokens_computed += sum(datum.model_input.length for datum in data)
        outputs = self._service.wait("scoring", self.client.forward(data, "cross_entropy")).loss_fn_outputs
        return end_to_end([output["logprobs"].to_numpy() for output in outputs], merged)

    def _step(self, data: list[tinker.Datum], lr: float) -> float:
        optim = self._config.actor_rollout_ref.actor.optim
        adam = tinker.AdamParams(
            learning_rate=lr,
            beta1=optim.betas[0],
            beta2=optim.betas[1],
            eps=TORCH_ADAM_EPS,
            weight_decay=optim.weight_decay,
            grad_clip_norm=optim.clip_grad,
        )
        self.tokens_computed += sum(datum.model_input.length for datum in data)
        # Both are sent before either is awaited, as the SDK advises: the service then needs no second round.
        backward, step = self.client.forward_backward(data, "cross_entropy"), self.client.optim_step(adam)
        self.updates += 1
        self._service.wait("updating", backward)
        return self._checked_norm(self._service.wait("updating", step).metrics or {})

    def _checked_norm(self, reported: dict[str, float]) -> float:
        if GRAD_NORM_METRIC not in reported and not self._said_no_norm:
            self._said_no_norm = True
            self._notify("This Tinker service reports no gradient norm, so actor/grad_norm is logged as 0.")
        norm = reported.get(GRAD_NORM_METRIC, 0.0)
        if not math.isfinite(norm):
            raise RunError(
                "Tinker stepped on a gradient that is not finite, which cannot be undone. Lower "
                "actor_rollout_ref.actor.optim.lr, and run the command again: it resumes from the last checkpoint."
            )
        return norm


def end_to_end(logprobs: Sequence[np.ndarray], merged: Sequence[MergedRow]) -> np.ndarray:
    if [len(each) for each in logprobs] != [len(row.tokens) - 1 for row in merged]:
        raise RunError("The service did not give one log-prob per token, as Tinker does. Check tinker.base_url.")
    return np.concatenate(logprobs)


def target_places(merged: Sequence[MergedRow]) -> list[np.ndarray]:
    """Per step, in the batch's order: where its targets lie among all the sequences' log-probs, end to end."""
    places: dict[int, np.ndarray] = {}
    start = 0
    for row in merged:
        places |= {index: start + step.targets - 1 for index, step in row.steps.items()}
        start += len(row.tokens) - 1
    return [places[index] for index in range(len(places))]


def entropy_estimate(logprobs: torch.Tensor) -> torch.Tensor:
    """A per-token entropy estimate whose value and gradient are both unbiased over tokens sampled from the policy."""
    return -logprobs.detach() * (logprobs - logprobs.detach()).exp()


def _datum(tokens: np.ndarray, weights: np.ndarray) -> tinker.Datum:
    ids = tokens.astype(np.int64)
    inputs: dict[str, np.ndarray] = {"target_tokens": ids[1:], "weights": weights.astype(np.float32)}
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(ids[:-1].tolist()),
        loss_fn_inputs={name: tinker.TensorData.from_numpy(values) for name, values in inputs.items()},
    )
