"""The driver's side: it starts the ranks and the replicas, and passes the loop's calls on to them."""

import inspect
import io
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager

from agent_r1.algorithms.losses import POLICY_LOSSES
from agent_r1.backends.verl.cluster import failures_explained, gather
from agent_r1.backends.verl.learner import make_learners
from agent_r1.backends.verl.sampler import ReplicaSampler
from agent_r1.backends.verl.settings import TRANSFORMERS_SAMPLER, sampler_name, verl_settings
from agent_r1.backends.verl.worker import Worker
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.model.learner import POLICY_FOLDER, Row

DOING = {"build": "loading the models", "score": "scoring", "learn": "updating", "save": "saving", "load": "resuming"}


class VerlBackend:
    """Lives inside `cluster.connected`, whose end stops every worker."""

    sampler_is_separate = True

    def __init__(self, config: Config, chat: ChatFormat, with_critic: bool, run_folder: Path) -> None:
        self._chat = chat
        self._sync_seconds = 0.0
        settings = verl_settings(config, chat.context_length)
        actor, trainer = config.actor_rollout_ref.actor, config.trainer
        _ship_by_value(POLICY_LOSSES.get(actor.policy_loss.loss_mode).per_token)

        worker = RayClassWithInitArgs(
            ray.remote(Worker), settings, config.needs_reference, with_critic, config.actor_rollout_ref.model.train_only
        )
        on_gpus = trainer.device == "cuda"
        pool = RayResourcePool([trainer.n_gpus_per_node] * trainer.nnodes, on_gpus, max_colocate_count=1)
        with failures_explained("starting"):
            self._group = RayWorkerGroup(pool, worker, device_name=trainer.device)
        self._learners = make_learners(self._call, self._call_all("build", run_folder), actor.entropy_coeff > 0)
        self.policy, self.critic = self._learners["policy"], self._learners.get("critic")

        with failures_explained("starting the replicas"), redirect_stdout(io.StringIO()):
            self._servers = LLMServerManager.create(config=settings, worker_group=self._group)
        sync_settings = omega_conf_to_dataclass(settings.actor_rollout_ref.rollout.checkpoint_engine)
        self._weights = CheckpointEngineManager(sync_settings, self._group, self._servers.get_replicas())
        self.sampler = ReplicaSampler(self._servers.get_client(), chat, sampler_name(config) == TRANSFORMERS_SAMPLER)
        self.release_sampler()

    def _call(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        with failures_explained(DOING[method]):
            workers = zip(self._group.workers, arguments, strict=True)
            return gather([getattr(worker, method).remote(*own) for worker, own in workers])

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._call(method, [arguments] * self._group.world_size)

    def reference_logprobs(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return self._learners["reference"].score(rows)

    def sync(self) -> None:
        started = time.perf_counter()
        self.sampler.weights_version += 1
        with failures_explained("sending weights to the replicas"):
            gather(self._group.update_weights(global_steps=self.sampler.weights_version, mode="naive"))
        self._sync_seconds += time.perf_counter() - started

    def release_sampler(self) -> None:
        self.sampler.raise_any_failure()
        with failures_explained("putting the replicas to sleep"):
            self._weights.sleep_replicas()

    def take_metrics(self) -> dict[str, float]:
        metrics = {"timing_s/sync": self._sync_seconds}
        self._sync_seconds = 0.0
        for role, learner in self._learners.items():
            metrics[f"tokens/{role}"], learner.tokens_computed = learner.tokens_computed, 0
        return metrics

    def save(self, folder: Path) -> None:
        self._call_all("save", folder)
        self._chat.tokenizer.save_pretrained(folder / POLICY_FOLDER)

    def load(self, folder: Path) -> None:
        self._call_all("load", folder)


def _ship_by_value(function: Any) -> None:
    """A user's loss may come from a file that the workers cannot import by name."""
    module = inspect.getmodule(function)
    if module and not module.__name__.startswith("agent_r1."):
        ray.cloudpickle.register_pickle_by_value(module)
