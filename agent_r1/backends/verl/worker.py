"""One rank: verl's worker for the policy and its reference, with verl's critic beside them."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from omegaconf import DictConfig
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name, get_torch_device
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from agent_r1.backends.merging import MergedRow
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.backends.protocols.learner import Loss
from agent_r1.backends.verl import engines, transformers_replica  # noqa: F401  # The second registers with verl.
from agent_r1.backends.verl.batches import Batch
from agent_r1.backends.verl.learner import Layout
from agent_r1.backends.verl.settings import NO_REPLICAS
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.master_weights import spread, untrained_as_published
from agent_r1.errors import RunError

Role = Literal["policy", "reference", "critic"]
SHARDS_FOLDER = "verl"


class Worker(ActorRolloutRefWorker):
    role: str

    def __init__(self, settings: DictConfig, with_reference: bool, with_critic: bool, ours: ModelConfig) -> None:
        model = settings.actor_rollout_ref.model
        # Switching the adapter off gives the starting policy only if the adapter was new.
        own_reference = with_reference and bool(model.lora_adapter_path or not model.lora_rank)
        super().__init__(settings.actor_rollout_ref, "actor_rollout_ref" if own_reference else "actor_rollout")
        if self.config.rollout.name == NO_REPLICAS:
            # verl builds the parts that the role names, but takes no name for a policy and its reference alone.
            self.role = self.role.replace("_rollout", "")
        self._critic_settings = settings.critic if with_critic else None
        longest = settings.actor_rollout_ref.rollout.max_model_len
        overrides = engines.EngineOverrides(ours, longest, streams_stored_names=self.config.rollout.name == "vllm")
        self.actor_worker_cls = partial(_training_worker, overrides)
        self.ref_worker_cls = partial(
            _training_worker, replace(overrides, model=ours.model_copy(update={"train_only": []}))
        )
        self._roles: dict[str, Any] = {}
        self._training: Role | None = None
        self._on_device = ExitStack()

    def build(self, run_folder: Path) -> dict[str, Layout]:
        """Load the models, and say how each role takes its rows."""
        if not run_folder.is_dir():
            raise RunError(
                f"The node of rank {self.rank} does not see {run_folder}. "
                "Put trainer.default_local_dir on a file system that all nodes share."
            )
        # On a CPU, verl's own choice would name gloo twice.
        initialize_global_process_group_ray(backend="gloo" if get_device_name() == "cpu" else None)
        torch.manual_seed(self.config.rollout.seed)
        if self._critic_settings is not None:
            self._roles["critic"] = self._build_critic()
        self.init_model()
        if self.config.rollout.name == "vllm":
            from agent_r1.backends.verl.weight_transfer import guard

            guard(self.rollout)
        self._roles |= {"policy": self.actor, "reference": self.ref or self.actor}
        for worker in self._learners().values():
            spread(worker.engine.masters())
        return {role: _layout(worker.engine) for role, worker in self._roles.items()}

    def _build_critic(self) -> Any:
        critic = omega_conf_to_dataclass(self._critic_settings)
        engine = critic.engine
        engine.max_token_len_per_gpu = engine.infer_max_token_len_per_gpu = critic.ppo_max_token_len_per_gpu
        engine.micro_batch_size_per_gpu = critic.ppo_micro_batch_size_per_gpu
        engine.infer_micro_batch_size_per_gpu = critic.forward_micro_batch_size_per_gpu
        parts = {"engine_config": engine, "optimizer_config": critic.optim, "checkpoint_config": critic.checkpoint}
        worker = self.actor_worker_cls(
            TrainingWorkerConfig(model_type="value_model", model_config=critic.model, **parts)
        )
        worker.reset()
        return worker

    def score(self, rows: list[MergedRow], role: Role) -> dict[int, np.ndarray]:
        self._train(None)
        worker = self._roles[role]
        batch = Batch(
            rows,
            worker.engine_config.infer_micro_batch_size_per_gpu,
            temperature=self.config.rollout.temperature,
            use_remove_padding=worker.engine.packs_rows,
            compute_loss=False,
            no_lora_adapter=role == "reference" and self.ref is None,
        )
        output = worker.infer_batch(batch.data)
        return {} if output is None else batch.scores(output["values" if role == "critic" else "log_probs"])

    def learn(
        self, rows: list[MergedRow], role: Role, loss: Loss, lr: float, with_entropy: bool
    ) -> tuple[float, dict[str, float]] | None:
        """Take an optimizer step, and return the gradient norm and this rank's metrics, or None on a duplicate rank."""
        self._train(role)
        worker = self._roles[role]
        batch = Batch(
            rows,
            worker.engine_config.micro_batch_size_per_gpu,
            temperature=self.config.rollout.temperature,
            use_remove_padding=worker.engine.packs_rows,
            calculate_entropy=with_entropy,
            disable_auto_offload=True,
        )
        worker.set_loss_fn(batch.loss_function(loss))
        for group in worker.engine.optimizer.param_groups:
            group["lr"] = lr
        output = worker.train_batch(batch.data)
        return None if output is None else (tensordict_utils.get(output, "metrics")["grad_norm"], dict(batch.metrics))

    def _train(self, role: Role | None) -> None:
        """Put only this role in train mode, so that an offloaded model moves to the GPU once for all mini-batches."""
        if role != self._training:
            self._on_device.close()
            self._training = role
            if role:
                self._on_device.enter_context(self._roles[role].engine.train_mode())

    def free_memory(self) -> None:
        self._train(None)
        get_torch_device().empty_cache()

    def _learners(self) -> dict[str, Any]:
        return {role: worker for role, worker in self._roles.items() if role != "reference"}

    def save(self, folder: Path) -> None:
        self._train(None)
        for role, worker in self._learners().items():
            worker.save_checkpoint(str(folder / SHARDS_FOLDER / role))
        self.save_policy(folder / POLICY_FOLDER, "float32")

    def save_policy(self, folder: Path, dtype: str) -> None:
        self._train(None)
        with self.actor.engine.eval_mode(), untrained_as_published(self.actor.engine.masters()):
            self.actor.engine.export(str(folder), dtype)

    def load(self, folder: Path) -> None:
        self._train(None)
        for role, worker in self._learners().items():
            optimizer = worker.engine.optimizer
            configured = [dict(group) for group in optimizer.param_groups]
            worker.load_checkpoint(str(folder / SHARDS_FOLDER / role))
            # The checkpoint brings the optimizer's settings along, but the config decides those.
            for group, settings in zip(optimizer.param_groups, configured, strict=True):
                group.update(settings)


def _layout(engine: Any) -> Layout:
    config = engine.engine_config
    limits = {
        "score": (config.infer_max_token_len_per_gpu, config.infer_micro_batch_size_per_gpu),
        "learn": (config.max_token_len_per_gpu, config.micro_batch_size_per_gpu),
    }
    place, ranks = engine.get_data_parallel_rank(), engine.get_data_parallel_size()
    return Layout(place, ranks, limits, engine.tree_obstacle, engine.packs_rows)


def _training_worker(overrides: engines.EngineOverrides, config: TrainingWorkerConfig) -> TrainingWorker:
    worker = TrainingWorker(config)
    worker.engine.overrides = overrides
    return worker
