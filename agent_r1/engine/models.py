"""Loading models for training."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from agent_r1.config.pretrained import absolute_path, raise_if_untrusted
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.frozen_weights import (
    hold_in_two_bytes,
    keep_trainable_through,
    nf4_settings,
    refuse_second_quantization,
)
from agent_r1.engine.multimodal import in_towers, is_multimodal, renamed, towers
from agent_r1.errors import ConfigError, RunError, suggest


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def skeleton_of(config: Any, trust_remote_code: bool = False) -> Any:
    """The model on the meta device, with no memory for its weights."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def load_model(
    path: str,
    device: str,
    trust_remote_code: bool = False,
    complete: bool = False,
    *,
    in_two_bytes: bool = False,
    quantization: str | None = None,
) -> Any:
    """Load a model in eval mode, in float32 unless it stays frozen: a small update would vanish in bfloat16.

    Unless it must be `complete`, transformers warns of a weight that the files lack, and draws it at random.
    """
    path = absolute_path(path)
    options: dict[str, Any] = {"dtype": "auto" if in_two_bytes else torch.float32}
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if quantization:
            refuse_second_quantization(config, path)
            options |= {
                "quantization_config": nf4_settings(skeleton_of(config, trust_remote_code)),
                "device_map": device,
            }
        model, report = auto_class(config).from_pretrained(
            path, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise_if_untrusted(path, error)
        raise ConfigError(
            f"Cannot load '{path}' as a causal language model: {str(error).strip().splitlines()[0]}"
        ) from error
    if complete and (missing := sorted(report["missing_keys"])):
        raise RunError(f"{path} lacks {len(missing)} weights, such as {missing[0]}. Use another checkpoint.")
    keep_trainable_through(model)
    if quantization:
        # Any weight that is still a view of the model's file keeps all of that mapped.
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.clone()
    if in_two_bytes:
        hold_in_two_bytes(model)
    # Always in eval mode: dropout would make the learner disagree with the sampler.
    return model.to(device).eval()


def copy_weights(source: Any, target: Any) -> None:
    """Copy `source`'s weights into `target`. If `source` is the language model alone, the towers stay as they are."""
    own, unused = target.state_dict(), towers(target)
    kept = {name: weight for name, weight in own.items() if in_towers(name, unused)}
    try:
        target.load_state_dict(kept | renamed(source.state_dict(), own))
    except RuntimeError as error:
        raise RunError(
            f"{source.name_or_path} does not fit {target.name_or_path}. Restore the model that the run began with.\n"
            f"{str(error)[:400]}"
        ) from error


def in_dtype(weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The weights in main memory, with their matrices in this dtype. Tied ones stay tied."""
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for weight in weights.values():
        if (key := (weight.data_ptr(), weight.shape)) not in copies:
            copies[key] = weight.to("cpu", dtype if weight.is_floating_point() and weight.ndim > 1 else None)
    return {name: copies[weight.data_ptr(), weight.shape] for name, weight in weights.items()}


def choose_trainable(model: Any, config: ModelConfig) -> Any | None:
    """Freeze what is not trained. With LoRA, the adapters go into `model` and their peft wrapper is returned."""
    if config.train_vision and not towers(model):
        raise ConfigError("The model has no vision weights. Remove actor_rollout_ref.model.train_vision.")
    adapter = None
    if config.lora_rank or config.lora_adapter_path:
        from agent_r1.engine.adapters import add_adapter

        adapter = add_adapter(model, config)
    elif config.train_only:
        freeze_all_but(model, config.train_only)
    for tower in towers(model):
        if not (config.train_vision and adapter):
            model.get_submodule(tower).requires_grad_(config.train_vision)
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
