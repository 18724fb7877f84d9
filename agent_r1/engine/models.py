"""Loading models for training, and writing the policy back out."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from agent_r1.config.schema import ModelConfig
from agent_r1.errors import ConfigError, suggest
from agent_r1.model.pretrained import absolute_path


def load_model(path: str, device: str) -> Any:
    """Weights are float32 even when the arithmetic is not: a small step would vanish in bfloat16."""
    path = absolute_path(path)
    try:
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load '{path}' as a causal language model: {str(error).splitlines()[0]}") from error
    # Always in eval mode: dropout would make the learner disagree with the sampler.
    return model.to(device).eval()


def choose_trainable(model: Any, config: ModelConfig) -> Any | None:
    """Freeze what is not trained. With LoRA, the adapters go into `model` and their peft wrapper is returned."""
    if not config.lora_rank:
        if config.train_only:
            freeze_all_but(model, config.train_only)
        return None
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=config.target_modules, task_type="CAUSAL_LM"
    )
    try:
        adapter = get_peft_model(model, lora).eval()
    except ValueError as error:
        raise ConfigError(f"actor_rollout_ref.model.target_modules: {error}") from error
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise ConfigError("actor_rollout_ref.model.target_modules: LoRA on the output layer is not supported.")
    return adapter


def freeze_all_but(model: Any, modules: list[str]) -> None:
    known = {part for name, _ in model.named_parameters() for part in name.split(".")[:-1] if not part.isdigit()}
    for module in modules:
        if module not in known:
            raise ConfigError(
                f"actor_rollout_ref.model.train_only: the model has no module '{module}'. {suggest(module, known)} "
                "Set it to [] to train all weights."
            )
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in modules for part in name.split(".")))


def enable_gradient_checkpointing(model: Any) -> None:
    # The switch in transformers only acts in train mode.
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_checkpointed, layer.forward)  # type: ignore[method-assign]


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def merge_adapter(adapter_folder: Path, output: Path) -> None:
    """Write the base model with the adapter folded in, as a plain transformers folder."""
    from peft import PeftConfig, PeftModel
    from transformers import AutoTokenizer

    base = load_model(str(PeftConfig.from_pretrained(str(adapter_folder)).base_model_name_or_path), "cpu")
    PeftModel.from_pretrained(base, adapter_folder).merge_and_unload().save_pretrained(output)
    AutoTokenizer.from_pretrained(adapter_folder).save_pretrained(output)
