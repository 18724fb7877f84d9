"""A tiny shape for each family of models, with what sets the family apart. Windows are shorter than the tests' rows."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.helpers import tiny


@dataclass(frozen=True)
class Family:
    model_type: str
    shares: Literal["tree", "chains"]
    changes: dict[str, Any] = field(default_factory=dict)
    wrapper: tuple[str, dict[str, Any]] | None = None
    """The model type and settings of the multimodal model that holds this language model."""

    def make(self, vocab_size=300, **changes):
        changes = copy.deepcopy({**self.changes, **changes})
        if self.wrapper is None:
            return tiny.make_model(self.model_type, vocab_size, **changes)
        torch.manual_seed(0)
        text = AutoConfig.for_model(self.model_type, **{**tiny.SHAPE, "vocab_size": vocab_size, **changes})
        config = AutoConfig.for_model(self.wrapper[0], text_config=text, **copy.deepcopy(self.wrapper[1]))
        return AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


ROPE_SWITCH = 16
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 16}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
PHI_4 = {
    "original_max_position_embeddings": ROPE_SWITCH,
    "sliding_window": 4096,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [2.0, 4.0, 8.0, 16.0],
        "original_max_position_embeddings": ROPE_SWITCH,
    },
}
GRANITE = {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "layer_types": ["mamba", "attention"]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}

FAMILIES = {
    "Llama 3.1": Family("llama", "tree"),
    "Qwen2.5": Family("qwen2", "tree"),
    "Qwen3": Family("qwen3", "tree"),
    "Qwen3-Coder": Family("qwen3_moe", "tree", EXPERTS),
    "GLM-4.5": Family("glm4_moe", "tree", ROUTED),
    "DeepSeek V3": Family("deepseek_v3", "tree", {**ROUTED, **LATENT, "num_key_value_heads": 4}),
    "Mistral": Family("mistral", "tree", {"sliding_window": 6}),
    "Mistral 3": Family("mistral", "tree", {}, ("mistral3", {"vision_config": {**VISION, "head_dim": 8}})),
    "Gemma 2": Family(
        "gemma2",
        "tree",
        {**WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
    ),
    "Gemma 3": Family("gemma3_text", "tree", WINDOWED),
    "Gemma 3, multimodal": Family("gemma3_text", "tree", WINDOWED, ("gemma3", {"vision_config": VISION})),
    "Gemma 4": Family("gemma4_text", "tree", GEMMA_4, ("gemma4", {})),
    "gpt-oss": Family("gpt_oss", "tree", {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "Phi-4-mini": Family("phi3", "tree", PHI_4),
    "Granite": Family("granite", "tree", GRANITE),
    "Granite 4 hybrid": Family("granitemoehybrid", "chains", {**GRANITE, **MAMBA_2, "num_local_experts": 2}),
    "Qwen3.5": Family("qwen3_5_text", "chains", DELTA, ("qwen3_5", {"vision_config": QWEN_VISION})),
    "Qwen3.6 MoE": Family("qwen3_5_moe_text", "chains", {**DELTA, **SHARED_EXPERT}),
    "Qwen3-Next": Family("qwen3_next", "chains", {**DELTA, **SHARED_EXPERT}),
    "LFM2": Family("lfm2", "chains", {"layer_types": ["conv", "full_attention"]}),
    "Mamba": Family("mamba", "chains", {"state_size": 4}),
    "BLOOM": Family("bloom", "chains"),
}
