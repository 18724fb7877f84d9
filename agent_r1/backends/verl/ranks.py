"""The driver's side: it starts the ranks, and passes the loop's calls on to them."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
from omegaconf import DictConfig
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from agent_r1.algorithms.losses import POLICY_LOSSES
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.backends.verl.cluster import failures_explained, gather
from agent_r1.backends.verl.learner import make_learners
from agent_r1.backends.verl.settings import takes_gpu_slots
from agent_r1.backends.verl.worker import Worker
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.turn_end import stop_at_turn_end
from agent_r1.chat.vision import copy_processor
from agent_r1.config.schema import Config
from agent_r1.engine.reference_logprobs import write_fingerprint
from agent_r1.errors import Notify

DOING = {
    "build": "loading the models",
    "score": "scoring",
    "learn": "updating",
    "save": "saving",
    "save_policy": "writing the weights for vLLM",
    "free_memory": "making room for vLLM",
    "load": "resuming",
}


class VerlLearners:
    """The verl back end's policy, reference and critic. Use it inside `cluster.connected`, which stops the workers."""

    def __init__(
        self,
        config: Config,
        settings: DictConfig,
        chat: ChatFormat,
        with_critic: bool,
        run_folder: Path,
        notify: Notify,
    ) -> None:
        self.verl_settings = settings
        self._chat = chat
        self._settings = config.actor_rollout_ref
        actor, trainer = config.actor_rollout_ref.actor, config.trainer
        _ship_by_value(POLICY_LOSSES.get(actor.policy_loss.loss_mode).function)

        worker = RayClassWithInitArgs(
            ray.remote(Worker), settings, config.needs_reference, with_critic, config.actor_rollout_ref.model
        )
        pool = RayResourcePool(
            [trainer.n_gpus_per_node] * trainer.nnodes, takes_gpu_slots(config), max_colocate_count=1
        )
        with failures_explained("starting"):
            self.ranks = RayWorkerGroup(pool, worker, device_name=trainer.device)
        layouts = self._call_all("build", run_folder)
        self._learners = make_learners(self._call, layouts, actor.entropy_coeff > 0, notify)
        self.policy, self.critic = self._learners["policy"], self._learners.get("critic")

    def _call(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        with failures_explained(DOING[method]):
            workers = zip(self.ranks.workers, arguments, strict=True)
            return gather([getattr(worker, method).remote(*own) for worker, own in workers])

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._call(method, [arguments] * self.ranks.world_size)

    def reference_logprobs(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        return self._learners["reference"].score(rows)

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for role, learner in self._learners.items():
            metrics[f"tokens/{role}"], learner.tokens_computed = learner.tokens_computed, 0
        return metrics

    def save_for_sampler(self, folder: Path, dtype: str) -> None:
        self._call_all("save_policy", folder, dtype)

    def free_memory(self) -> None:
        self._call_all("free_memory")

    def save(self, folder: Path) -> None:
        self._call_all("save", folder)
        self._chat.tokenizer.save_pretrained(folder / POLICY_FOLDER)
        stop_at_turn_end(folder / POLICY_FOLDER, self._chat.tokenizer)
        if self._chat.vision:
            copy_processor(self._settings.model.path, folder / POLICY_FOLDER, self._settings.model.image_processor)
        counted = self.policy.tokens_computed
        dtype, temperature = self._settings.model.dtype, self._settings.rollout.temperature
        write_fingerprint(folder / POLICY_FOLDER, self.policy.score, self._chat.tokenizer, dtype, temperature)
        self.policy.tokens_computed = counted

    def load(self, folder: Path) -> None:
        self._call_all("load", folder)


def _ship_by_value(function: Any) -> None:
    """Have Ray pickle a user's loss by value, since the workers may be unable to import its file."""
    module = inspect.getmodule(function)
    if module and not module.__name__.startswith("agent_r1."):
        ray.cloudpickle.register_pickle_by_value(module)
