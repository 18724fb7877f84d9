"""Tinker's learners and weight sync, which pass the training loop's calls on to the service."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tinker

from agent_r1.backends.merging import merge
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.backends.tinker.download import download_adapter
from agent_r1.backends.tinker.learner import TinkerLearner, end_to_end, target_places
from agent_r1.backends.tinker.pointer import how_to_download, read_pointer, write_pointer
from agent_r1.backends.tinker.sampler import TinkerSampler
from agent_r1.backends.tinker.service import Service
from agent_r1.chat.format import ChatFormat
from agent_r1.config.pretrained import absolute_path
from agent_r1.config.schema import Config
from agent_r1.engine.reference_logprobs import write_fingerprint
from agent_r1.errors import RunError
from agent_r1.files import PARTIAL_SUFFIX, atomic

EXPORT_TTL_SECONDS = 6 * 3600
IF_STATE_IS_GONE = (
    "A state is gone once deleted or past tinker.checkpoint_ttl, and other accounts and services do not have it. "
    "To start over, add trainer.resume_mode=disable."
)


class Snapshots:
    """Tinker's weight sync, which gives the sampler a new client for each version of the weights."""

    def __init__(self, service: Service, policy: TinkerLearner, sampler: TinkerSampler) -> None:
        self._service = service
        self._policy = policy
        self._sampler = sampler
        self._sent: tuple[tinker.TrainingClient, int] | None = None
        self._seconds = 0.0

    def push(self, version: int | None = None) -> None:
        if self._sent == (current := (self._policy.client, self._policy.updates)):
            return
        started = time.perf_counter()
        snapshot = self._policy.client.save_weights_and_get_sampling_client()
        self._sampler.client = self._service.wait("sending weights to the sampler", snapshot)
        self._sent = current
        self._seconds += time.perf_counter() - started

    def release(self) -> None:
        self._sampler.raise_any_failure()

    def take_metrics(self) -> dict[str, float]:
        metrics = {"timing_s/sync": self._seconds, "tokens/sampler": self._sampler.tokens_computed}
        self._seconds = self._sampler.tokens_computed = 0
        return metrics


class TinkerLearners:
    critic = None

    def __init__(self, service: Service, config: Config, chat: ChatFormat, notify: Callable[[str], None]) -> None:
        self._service = service
        self._model = config.actor_rollout_ref.model.path
        self._checkpoint_ttl = config.tinker.checkpoint_ttl
        self._chat = chat
        self._notify = notify
        self.policy = TinkerLearner(service, config, notify)
        self._reference_tokens = 0

    @cached_property
    def _reference(self) -> tinker.SamplingClient:
        created = self._service.client.create_sampling_client(base_model=self._model)
        return self._service.wait("opening the reference model", created)

    def reference_logprobs(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        merged = merge(rows, with_last_target=True)
        self._reference_tokens += sum(len(row.tokens) for row in merged)
        answers = [self._reference.compute_logprobs(tinker.ModelInput.from_ints(row.tokens.tolist())) for row in merged]
        scored = [self._service.wait("scoring with the reference", answer) for answer in answers]
        logprobs = end_to_end([np.array(each[1:], np.float32) for each in scored], merged)
        return [logprobs[places] for places in target_places(merged)]

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {
            "tokens/policy": self.policy.tokens_computed,
            "tokens/reference": self._reference_tokens,
        }
        self.policy.tokens_computed = self._reference_tokens = 0
        return metrics

    def save(self, folder: Path) -> None:
        name = folder.name.removesuffix(PARTIAL_SUFFIX).lstrip(".")
        state_path = self._service.wait("saving", self.policy.client.save_state(name, self._checkpoint_ttl)).path
        write_pointer(folder, state_path)
        try:
            self._fetch_adapter(name, folder / POLICY_FOLDER)
        except RunError as error:
            # Raising would discard the pointer, and with it the training since the last checkpoint.
            self._notify(
                f"{str(error).strip()} The run can resume from {name}, but its adapter is only on Tinker. "
                f"{how_to_download(state_path)}"
            )

    def _fetch_adapter(self, name: str, folder: Path) -> None:
        doing = "exporting the adapter"
        export = self._service.wait(doing, self.policy.client.save_weights_external(name, EXPORT_TTL_SECONDS), "")
        files = self._service.wait(doing, self._service.rest.get_external_weights_urls(export.path), "")
        with atomic(folder) as partial:
            download_adapter(files.urls, partial, absolute_path(self._model))
            self._write_fingerprint(partial)
            self._chat.tokenizer.save_pretrained(partial)

    def _write_fingerprint(self, folder: Path) -> None:
        counted = self.policy.tokens_computed
        # The service does not say how it rounds.
        write_fingerprint(folder, self.policy.score, self._chat.tokenizer, "bfloat16")
        self.policy.tokens_computed = counted

    def load(self, folder: Path) -> None:
        state_path = read_pointer(folder)
        restored = self._service.client.create_training_client_from_state_with_optimizer(state_path, self._model)
        self.policy.client = self._service.wait(f"loading {state_path}", restored, IF_STATE_IS_GONE)
