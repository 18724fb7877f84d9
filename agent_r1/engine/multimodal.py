"""The language model inside a multimodal one. The whole is loaded and saved, so a checkpoint keeps its architecture."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

T = TypeVar("T")


def is_multimodal(config: Any) -> bool:
    wraps = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    is_causal = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    return wraps and not is_causal and not config.is_encoder_decoder


def towers(model: Any) -> list[str]:
    """The names of the outermost modules that text does not pass through, such as a vision tower."""
    if not is_multimodal(model.config):
        return []
    modules = dict(model.named_modules())
    used = [name for name, module in modules.items() if module in (model.get_decoder(), model.get_output_embeddings())]
    unused = [name for name in modules if name and not any(_within(name, u) or _within(u, name) for u in used)]
    return [name for name in unused if name.rpartition(".")[0] not in unused]


def in_towers(name: str, tower_names: Iterable[str]) -> bool:
    return any(_within(bare(name), bare(tower)) for tower in tower_names)


def _within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def bare(name: str) -> str:
    """A weight's name without the prefixes that a multimodal model or an adapter adds to it."""
    return re.sub(r"^((base_model|model|language_model)\.)+", "", name)


def renamed(stored: Mapping[str, T], own_names: Iterable[str]) -> dict[str, T]:
    """`stored` under a model's own names. What has no counterpart keeps its name."""
    own = set(own_names)
    by_bare_name = {bare(name): name for name in own}
    return {name if name in own else by_bare_name.get(bare(name), name): value for name, value in stored.items()}


def changes_vision(model: Any) -> bool:
    """Whether a picture's features can change: its towers are trained, or have an adapter that can be switched off."""
    names = towers(model)
    weights = ((name, weight) for name, weight in model.named_parameters() if in_towers(name, names))
    return any(weight.requires_grad or ".lora_" in name for name, weight in weights)
