"""Creating, loading and merging LoRA adapters. Every stored tensor must fit the model."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from safetensors import SafetensorError

from agent_r1.config.pretrained import absolute_path
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.model_traits import is_router
from agent_r1.engine.multimodal import bare, changes_vision, in_towers, renamed, towers
from agent_r1.errors import ConfigError, RunError

MODEL = "actor_rollout_ref.model"
Tensors = dict[str, torch.Tensor]


def add_adapter(model: Any, config: ModelConfig) -> Any:
    """Add a new or a stored LoRA adapter to `model` in place, and return its peft wrapper."""
    if config.lora_adapter_path:
        key, adapter = "lora_adapter_path", load_adapter(model, starting_adapter(config))
    else:
        key, rank, alpha = "target_modules", config.lora_rank, config.lora_alpha
        targets = lora_targets(model, config)
        try:
            adapter = _wrap(
                model,
                LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM"),
                [] if config.train_vision else towers(model),
            )
        except ValueError as error:
            raise ConfigError(f"{MODEL}.{key}: {error}") from error
        if targets != config.target_modules:
            # peft shortens a long list to endings such as down_proj, which it would read back as the experts' too.
            adapter.active_peft_config.target_modules = set(targets)
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise ConfigError(f"{MODEL}.{key}: LoRA on the output layer is not supported.")
    return adapter


def lora_targets(model: Any, config: ModelConfig) -> str | list[str]:
    """The modules to adapt. peft's all-linear would include routers and fused experts, which vLLM refuses."""
    names = [name for name, _ in model.named_modules()]
    if config.target_modules != "all-linear" or config._adapts_experts or not any(map(is_router, names)):
        return config.target_modules
    head, unused = model.get_output_embeddings(), [] if config.train_vision else towers(model)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and module is not head
        and not (is_router(name) or in_towers(name, unused))
    ]


def starting_adapter(config: ModelConfig) -> str:
    """The absolute path of `lora_adapter_path`, after checking that the adapter's rank is the run's."""
    path = absolute_path(str(Path(str(config.lora_adapter_path)).expanduser()))
    try:
        lora = read_settings(path)
    except ConfigError as error:
        raise ConfigError(f"{MODEL}.lora_adapter_path: {error}") from error
    # Samplers size their buffers by this key.
    if (rank := max([lora.r, *lora.rank_pattern.values()])) != config.lora_rank:
        raise ConfigError(f"The adapter in {MODEL}.lora_adapter_path has rank {rank}. Set {MODEL}.lora_rank={rank}.")
    return path


def read_settings(path: str) -> Any:
    remedy = "Give a folder with a LoRA adapter_config.json, such as a run's checkpoints/step_<n>/huggingface."
    try:
        lora = PeftConfig.from_pretrained(path)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"Cannot read the adapter '{path}'. {remedy}\n{error}") from error
    if not isinstance(lora, LoraConfig):
        raise ConfigError(f"'{path}' holds another kind of adapter. {remedy}")
    return lora


def base_of(adapter: Path) -> str:
    if not (base := read_settings(str(adapter)).base_model_name_or_path):
        raise RunError(f"{adapter / 'adapter_config.json'} names no model. Fill in its base_model_name_or_path.")
    return base


def load_adapter(model: Any, path: str) -> Any:
    lora, tensors = read_settings(path), _read_tensors(path)
    lora.inference_mode, lora.lora_dropout, lora.base_model_name_or_path = False, 0.0, None
    if lora.target_modules == "all-linear":
        # peft itself stores a list. What another writer counts as all shows in its tensors.
        lora.target_modules = {bare(name.partition(".lora_")[0]) for name in tensors if ".lora_" in name}
    untouched = [tower for tower in towers(model) if not any(in_towers(name, [tower]) for name in tensors)]
    try:
        adapter = _wrap(model, lora, untouched)
    except ValueError as error:
        raise _misfit(path, model, str(error)) from error
    _fill(adapter, tensors, path)
    return adapter


def restore_adapter(adapter: Any, path: str) -> None:
    """Load a checkpoint's adapter weights. An older one may hold untrained ones for the towers, which are skipped."""
    model = adapter.get_base_model()
    unused = [] if changes_vision(model) else towers(model)
    tensors = {name: tensor for name, tensor in _read_tensors(path).items() if not in_towers(name, unused)}
    _fill(adapter, tensors, path, unused)


def _read_tensors(path: str) -> Tensors:
    try:
        return load_peft_weights(path, device="cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"Cannot read the adapter's weights in '{path}'. Copy it again.\n{error}") from error


def _wrap(model: Any, lora: Any, left_out: list[str]) -> Any:
    targets, names = lora.target_modules, [name for name, _ in model.named_modules()]
    if not isinstance(targets, str):
        # A stored list may spell out the names that the modules had in another wrapping.
        lora.target_modules = {t if any(f".{n}".endswith(f".{t}") for n in names) else bare(t) for t in targets or ()}
    elif left_out and targets != "all-linear" and not any(re.fullmatch(targets, name) for name in names):
        lora.target_modules = {name for name in names if re.fullmatch(targets, f"model.{bare(name)}")} or targets
    if left_out:
        others = lora.exclude_modules or []
        patterns = [others] if isinstance(others, str) else [rf"(.*\.)?{re.escape(name)}" for name in others]
        lora.exclude_modules = "|".join(dict.fromkeys([*patterns, *(rf"{re.escape(t)}(\..*)?" for t in left_out)]))
    return get_peft_model(model, lora).eval()


def _fill(adapter: Any, tensors: Tensors, path: str, may_lack: list[str] | None = None) -> None:
    """Load the tensors into the adapter, and raise if any is extra or missing. peft would skip those silently."""
    own = [*get_peft_model_state_dict(adapter, save_embedding_layers=False), *adapter.state_dict()]
    try:
        result = set_peft_model_state_dict(adapter, renamed(tensors, own))
    except (RuntimeError, KeyError) as error:
        raise _misfit(path, adapter, " ".join(str(error).split("\n\t")[:2])) from error
    if extra := result.unexpected_keys:
        raise _misfit(path, adapter, f"{len(extra)} of its tensors have no place, such as {extra[0]}.")
    if missing := [name for name in result.missing_keys if ".lora_" in name and not in_towers(name, may_lack or [])]:
        raise _misfit(
            path, adapter, f"It lacks {len(missing)} tensors that its settings call for, such as {missing[0]}."
        )


def _misfit(path: str, model: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"The adapter in '{path}' does not fit {model.name_or_path}. {reason}\n"
        "Check that it was trained on this model, and that it is in peft's format."
    )


def merged(adapter: Any) -> Any:
    model = adapter.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding.weight is head.weight and any(hasattr(layer, "base_layer") for layer in (embedding, head)):
        # The adapter changed only one of the two uses of this weight.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapter.merge_and_unload()
