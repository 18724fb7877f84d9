"""Loading models for training."""

from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from agent_r1.config.pretrained import absolute_path, raise_if_untrusted
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.multimodal import in_towers, is_multimodal, renamed, towers
from agent_r1.errors import ConfigError, RunError, suggest


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def load_model(path: str, device: str, trust_remote_code: bool = False, complete: bool = False) -> Any:
    """Weights are float32 even when the compute dtype is not: a small step would vanish in bfloat16.

    Unless it must be `complete`, transformers warns of a weight that the files lack, and draws it at random.
    """
    path = absolute_path(path)
    try:
        model, report = auto_class(
            AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        ).from_pretrained(path, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise_if_untrusted(path, error)
        raise ConfigError(
            f"Cannot load '{path}' as a causal language model: {str(error).strip().splitlines()[0]}"
        ) from error
    if complete and (missing := sorted(report["missing_keys"])):
        raise RunError(f"{path} lacks {len(missing)} weights, such as {missing[0]}. Use another checkpoint.")
    # Always in eval mode: dropout would make the learner disagree with the sampler.
    return model.to(device).eval()


def copy_weights(source: Any, target: Any) -> None:
    """`source` may be the language model alone, in which case the towers stay as they are."""
    own, unused = target.state_dict(), towers(target)
    kept = {name: weight for name, weight in own.items() if in_towers(name, unused)}
    try:
        target.load_state_dict(kept | renamed(source.state_dict(), own))
    except RuntimeError as error:
        raise RunError(
            f"{source.name_or_path} does not fit {target.name_or_path}. Restore the model that the run began with.\n"
            f"{str(error)[:400]}"
        ) from error


def choose_trainable(model: Any, config: ModelConfig) -> Any | None:
    """Freeze what is not trained. With LoRA, the adapters go into `model` and their peft wrapper is returned."""
    adapter = None
    if config.lora_rank or config.lora_adapter_path:
        from agent_r1.engine.adapters import add_adapter

        adapter = add_adapter(model, config)
    elif config.train_only:
        freeze_all_but(model, config.train_only)
    for tower in towers(model):
        model.get_submodule(tower).requires_grad_(False)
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
