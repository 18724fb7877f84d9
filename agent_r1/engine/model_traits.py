"""What a model's config says about how its tokens may be batched, and what its modules are."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
ROUTERS = {"gate", "router", "shared_expert_gate"}


def unusual_layers(config: Any) -> str | None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or []) - ATTENTION_LAYERS
    return f"it has {', '.join(sorted(kinds))} layers" if kinds else None


def rope_switch(config: Any) -> int | None:
    """The length beyond which a LongRoPE model encodes all of a pass's positions differently, or None."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def packing_obstacle(config: Any) -> str | None:
    """Why packed rows, told apart only by their positions, would affect each other in this model, or None."""
    if reason := unusual_layers(config):
        return f"{reason}, which run on from one row into the next"
    if config.model_type == "gpt_oss":
        return "transformers 5.9 makes its attention masks without looking at the positions"
    if (kind := type(config.get_text_config())) in MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
        if not model_class.is_backend_compatible():
            return "its layers are not known to keep packed rows apart"
    return None


def is_router(module_name: str) -> bool:
    """Whether the module chooses among experts, or is part of one that does."""
    return not ROUTERS.isdisjoint(module_name.split("."))
