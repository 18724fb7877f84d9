"""A policy in this process, with a reference and a critic where needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from agent_r1.backends.local.learner import LocalLearner
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.turn_end import stop_at_turn_end
from agent_r1.chat.vision import copy_processor
from agent_r1.config.schema import Config
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.cpu_tuning import keep_freed_memory, limit_fragmentation, speed_up_training
from agent_r1.engine.frozen_weights import is_in_two_bytes
from agent_r1.engine.images import ImageEncoder
from agent_r1.engine.master_weights import cast_weights, spread, untrained_as_published
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.models import choose_trainable, copy_weights, enable_gradient_checkpointing, in_dtype, load_model
from agent_r1.engine.multimodal import changes_vision, in_towers, is_multimodal, renamed, towers
from agent_r1.engine.reference_logprobs import HAS_CHANGED, as_row, read_fingerprint, write_fingerprint

T = TypeVar("T")


class LocalLearners:
    """The local back end's policy, reference and critic. Without `trains`, the policy is loaded as a frozen model."""

    def __init__(
        self, config: Config, chat: ChatFormat, with_critic: bool, notify: Callable[[str], None], trains: bool = True
    ) -> None:
        self._trains = trains
        self._config = config
        self._chat = chat
        self._notify = notify
        self._max_length = config.data.max_prompt_length + config.data.max_response_length
        if on_cpu := config.trainer.device == "cpu":
            limit_fragmentation()
            keep_freed_memory(False)
        # All tensor work runs on this one thread. A second would bring its own OpenMP team, and with more threads
        # than cores they sleep between operations, which slows decoding by a sixth.
        self.executor = ThreadPoolExecutor(1, "torch")
        self._run(self._build, with_critic)
        # Quantized layers are unpacked in every pass, and the holes that they leave would double the run's memory.
        if on_cpu and not config.actor_rollout_ref.model.quantization:
            keep_freed_memory()

    def _run(self, function: Callable[..., T], *args: Any) -> T:
        return self.executor.submit(function, *args).result()

    def _build(self, with_critic: bool) -> None:
        config = self._config
        torch.manual_seed(config.trainer.seed)
        model = config.actor_rollout_ref.model
        runner = self._load_runner(model.path, model.enable_gradient_checkpointing, "policy")
        self._adapter = choose_trainable(runner.model, model)
        spread(self._masters(runner))
        self.policy = LocalLearner(runner, config.actor_rollout_ref.actor.optim, self._run)
        self.critic = self._load_critic() if with_critic else None
        self._reference: ModelRunner | None = None
        self._starting_adapter: dict[str, torch.Tensor] = {}
        if config.needs_reference and model.lora_adapter_path:
            self._starting_adapter = {name: weight.detach().clone() for name, weight in runner.trainable().items()}
        if config.needs_reference and self._adapter is None:
            self._reference = self._load_runner(model.path, False, None)
            self._reference.model.requires_grad_(False)
        runner.images = self._image_encoder(runner)
        if self._reference:
            self._reference.images = self._image_encoder(self._reference, runner.images)
        if self.critic:
            is_same = config.critic.model.path in (None, model.path)
            self.critic.runner.images = self._image_encoder(self.critic.runner, runner.images if is_same else None)

    def _image_encoder(self, runner: ModelRunner, of_same_model: ImageEncoder | None = None) -> ImageEncoder | None:
        vision = self._chat.vision
        if vision is None or runner.model.config.model_type != vision.architecture:
            return None
        if of_same_model and not of_same_model.is_trained:
            return of_same_model
        budget = self._config.actor_rollout_ref.model.image_cache_gb * 1e9
        return ImageEncoder(vision, budget, changes_vision(runner.model), runner.dtype)

    def _load_runner(self, path: str, checkpointing: bool, role: str | None) -> ModelRunner:
        settings = self._config.actor_rollout_ref
        is_frozen = role is None or not self._trains or settings.model.lora_rank > 0
        model = load_model(
            path,
            self._config.trainer.device,
            settings.model.trust_remote_code,
            in_two_bytes=is_frozen and settings.model.dtype == "bfloat16",
            quantization=settings.model.quantization,
        )
        obstacle = enable_tree(model, self._max_length) if settings.model.use_prefix_tree else "use_prefix_tree is off"
        if obstacle and role:
            self._notify(
                f"The {role} takes separate sequences, which is slower than a prefix tree, because {obstacle}."
            )
        speed_up_training(model)
        if checkpointing:
            enable_gradient_checkpointing(model)
        return ModelRunner(
            model,
            uses_tree=obstacle is None,
            max_tokens=settings.actor.ppo_max_token_len_per_gpu,
            temperature=settings.rollout.temperature,
            dtype=getattr(torch, settings.model.dtype),
            notify=self._notify,
        )

    def _masters(self, runner: ModelRunner) -> list[torch.Tensor]:
        return cast_weights(runner.model) if self._trains and runner.dtype == torch.bfloat16 else []

    def _load_critic(self) -> LocalLearner:
        model, critic = self._config.actor_rollout_ref.model, self._config.critic
        checkpointing = critic.model.enable_gradient_checkpointing
        checkpointing = model.enable_gradient_checkpointing if checkpointing is None else checkpointing
        runner = self._load_runner(critic.model.path or model.path, checkpointing, "critic")
        choose_trainable(runner.model, model.model_copy(update={"lora_adapter_path": None}))
        unused_head = runner.model.get_output_embeddings()
        if unused_head.weight is not runner.model.get_input_embeddings().weight:
            unused_head.requires_grad_(False)
        spread(self._masters(runner))
        runner.value_head = torch.nn.Linear(unused_head.in_features, 1, device=runner.device)
        # From zero, so that the first advantages hold no noise from a random head.
        for weight in runner.value_head.parameters():
            torch.nn.init.zeros_(weight)
        return LocalLearner(runner, critic.optim, self._run)

    def reference_logprobs(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        if self._reference is not None:
            return self._run(self._reference.score, rows)
        if self._starting_adapter:
            return self._run(self._score_with_starting_adapter, rows)
        assert self._adapter is not None
        with self._adapter.disable_adapter():
            return self.policy.score(rows)

    def _score_with_starting_adapter(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        weights = self.policy.runner.trainable()
        current = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = self._starting_adapter[name]
            return self.policy.runner.score(rows)
        finally:
            for name, weight in weights.items():
                weight.data = current[name]

    def take_metrics(self) -> dict[str, float]:
        counters: dict[str, Any] = {"reference": self._reference}
        counters |= {role: learner.runner for role, learner in self._learners().items()}
        metrics = {}
        for name, counter in counters.items():
            if counter is not None:
                metrics[f"tokens/{name}"], counter.tokens_computed = counter.tokens_computed, 0
        for images in {each.images for each in counters.values() if each and each.images and each.images.is_used}:
            metrics["images/encoded"], images.encoded = metrics.get("images/encoded", 0) + images.encoded, 0
            metrics["timing_s/images"], images.seconds = metrics.get("timing_s/images", 0) + images.seconds, 0.0
        return metrics

    def _learners(self) -> dict[str, LocalLearner]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def save_for_sampler(self, folder: Path, dtype: str) -> None:
        if self._adapter:
            self._adapter.save_pretrained(folder)
        else:
            model = self.policy.runner.model
            model.save_pretrained(folder, state_dict=in_dtype(model.state_dict(), getattr(torch, dtype)))

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def save(self, folder: Path) -> None:
        with untrained_as_published(self._masters(self.policy.runner)):
            self._save(folder)

    def _save(self, folder: Path) -> None:
        (self._adapter or self.policy.runner.model).save_pretrained(folder / POLICY_FOLDER)
        self._chat.tokenizer.save_pretrained(folder / POLICY_FOLDER)
        stop_at_turn_end(folder / POLICY_FOLDER, self._chat.tokenizer)
        if is_multimodal(self.policy.runner.model.config):
            model = self._config.actor_rollout_ref.model
            copy_processor(model.path, folder / POLICY_FOLDER, model.image_processor)
        quantization = self._config.actor_rollout_ref.model.quantization
        dtype, score = self._exact_scoring()
        write_fingerprint(folder / POLICY_FOLDER, score, self._chat.tokenizer, dtype, quantization=quantization)
        for role, learner in self._learners().items():
            save_file(learner.optimizer_tensors(), folder / f"{role}_optimizer.safetensors")
        if self.critic:
            weights = {name: weight.detach() for name, weight in self.critic.runner.trainable().items()}
            save_file(weights, folder / "critic.safetensors")

    def _exact_scoring(self) -> tuple[str, Callable[[Sequence[TrainingSample]], list[np.ndarray]]]:
        """The widest dtype that the policy's weights allow, and a function that scores in it, at a temperature of 1."""
        dtype = "bfloat16" if is_in_two_bytes(self.policy.runner.model) else "float32"
        runner = replace(self.policy.runner, dtype=getattr(torch, dtype), temperature=1.0)
        return dtype, partial(self._run, runner.score)

    def require_policy_of(self, checkpoint: Path) -> None:
        """Raise unless the policy gives the log-probs that the checkpoint recorded."""
        if (recorded := read_fingerprint(checkpoint)) is None:
            return
        dtype, score = self._exact_scoring()
        (found,) = score([as_row(recorded.tokens)])
        coarser = "bfloat16" if "bfloat16" in (dtype, recorded.dtype) else dtype
        recorded.gap(found, coarser, f"The checkpoint in {checkpoint}", HAS_CHANGED)

    def load(self, folder: Path) -> None:
        self._run(self._load, folder)

    def _load(self, folder: Path) -> None:
        policy = str(folder / POLICY_FOLDER)
        if self._adapter is not None:
            from agent_r1.engine.adapters import restore_adapter

            restore_adapter(self._adapter, policy)
        else:
            # Through transformers, since it may store weights under other names and in several files.
            trusted = self._config.actor_rollout_ref.model.trust_remote_code
            copy_weights(load_model(policy, "cpu", trusted, complete=True), self.policy.runner.model)
            spread(self._masters(self.policy.runner))
        if self.critic:
            weights = self.critic.runner.trainable()
            saved = renamed(load_file(folder / "critic.safetensors"), weights)
            for name, weight in weights.items():
                weight.detach().copy_(saved[name])
        for role, learner in self._learners().items():
            learner.load_optimizer_tensors(_read_moments(folder / f"{role}_optimizer.safetensors", learner.runner))

    def close(self) -> None:
        self.executor.shutdown()


def _read_moments(file: Path, runner: ModelRunner) -> dict[str, torch.Tensor]:
    """Read the optimizer's state under this model's weight names.

    An older checkpoint of a multimodal model uses its language model's names, or also has state for the towers.
    """
    unused = [] if changes_vision(runner.model) else towers(runner.model)
    stored = {key: tensor for key, tensor in load_file(file).items() if not in_towers(key, unused)}
    moments = {key.rpartition("/")[2] for key in stored}
    return renamed(stored, (f"{name}/{moment}" for name in runner.trainable() for moment in moments))
