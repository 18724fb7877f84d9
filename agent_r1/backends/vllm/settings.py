"""Our settings and requests in vLLM's terms, and those that it cannot honour. Nothing here imports vLLM."""

import os
import sys
from pathlib import Path
from typing import Any

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.vllm import on_cpu
from agent_r1.chat.format import ChatFormat
from agent_r1.config.pretrained import load_model_config
from agent_r1.config.schema import Config, RolloutConfig
from agent_r1.engine.model_traits import rope_switch
from agent_r1.errors import ConfigError

ROLLOUT = "actor_rollout_ref.rollout"
VERSIONS = {"vllm": "==0.24.*"}
"""The vLLM version that has been tested, and that verl and our CPU plugin need."""
WITHOUT_A_COMPILER = {"gdn_prefill_backend": "triton"}
"""Engine options that avoid FlashInfer's Qwen3.5 kernel. Like its sampler, it compiles with an nvcc that pip lacks."""
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""Variables that keep vLLM on loopback. Without the first, it finds its address by a socket to a public DNS server."""


def platform_variables(config: Config) -> dict[str, str]:
    sampler = {"VLLM_USE_FLASHINFER_SAMPLER": os.environ.get("VLLM_USE_FLASHINFER_SAMPLER", "0")}
    return sampler | {on_cpu.SWITCH: "1" if config.trainer.device == "cpu" else "0"}


def with_own_programs() -> dict[str, str]:
    """A PATH that starts with this Python's bin folder. vLLM runs ninja by name, and the venv may not be active."""
    return {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}


def seeds_requests(config: Config) -> bool:
    """Whether requests to vLLM carry a seed, which by default they do only on a CPU.

    On a GPU, a seed costs a kernel for each request and token, and replies vary with the batch all the same.
    """
    chosen = config.actor_rollout_ref.rollout.seed_requests
    return config.trainer.device == "cpu" if chosen is None else chosen


def exact_logprob_modes(rollout: RolloutConfig) -> list[str]:
    """vLLM's `logprobs_mode` values that match the learner's log-probs under these sampling settings.

    Ours come after temperature and before top-p and top-k. vLLM's come after all three, or before all three.
    """
    exact = {"processed_logprobs": rollout.top_p == 1 and rollout.top_k <= 0, "raw_logprobs": rollout.temperature == 1}
    return [mode for mode, is_exact in exact.items() if is_exact]


def check_sampling(config: Config) -> None:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    # vLLM refuses a higher temperature, and raises a lower one without telling the trainer.
    if not 0.01 <= rollout.temperature <= 2 or rollout.val_kwargs.temperature > 2:
        raise ConfigError(f"vLLM samples at temperatures from 0.01 to 2. Change {ROLLOUT}.temperature or val_kwargs.")
    if not exact_logprob_modes(rollout):
        raise ConfigError(
            "With top_p or top_k and a temperature other than 1, vLLM cannot give the log-probs that training needs. "
            f"Set {ROLLOUT}.temperature=1, or {ROLLOUT}.top_p=1 and top_k=-1."
        )
    if model.lora_rank > LORA_RANKS[-1]:
        raise ConfigError(f"vLLM takes adapters up to rank {LORA_RANKS[-1]}. Lower actor_rollout_ref.model.lora_rank.")
    starts_on_gpus = config.trainer.device == "cuda" and rollout.server in (None, "start")
    if model.lora_rank and model.dtype == "float32" and starts_on_gpus:
        raise ConfigError("vLLM's LoRA kernels take no float32. Set actor_rollout_ref.model.dtype=bfloat16.")


def check_heads(config: Config, width: int) -> None:
    policy = config.actor_rollout_ref.model
    model = load_model_config(policy.path, "actor_rollout_ref.model.path", policy.trust_remote_code).get_text_config()
    if getattr(model, "num_attention_heads", width) % width:
        raise ConfigError(
            f"{ROLLOUT}.tensor_model_parallel_size={width} does not divide the model's {model.num_attention_heads} "
            "attention heads. Choose a size that does."
        )


def check_rope(config: Config, longest: int) -> None:
    """Refuse rows longer than a LongRoPE model's switch to its long-context encoding.

    Past that length, vLLM encodes all positions for the long context, and verl those of each pass that is long.
    """
    policy = config.actor_rollout_ref.model
    switch = rope_switch(load_model_config(policy.path, "actor_rollout_ref.model.path", policy.trust_remote_code))
    if switch and longest > switch:
        raise ConfigError(
            f"{policy.path} changes its position encoding (LongRoPE) past {switch} tokens, where verl and vLLM give "
            f"other log-probs than those that are trained. Keep data.max_prompt_length plus max_response_length within "
            f"{switch}, or use backend=local with its own sampler."
        )


def sampling_arguments(params: SamplingParams, chat: ChatFormat, is_seeded: bool = True) -> dict[str, Any]:
    """The keyword arguments of vLLM's SamplingParams for this request."""
    return {
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k,
        "seed": params.seed if is_seeded else None,
        "stop_token_ids": sorted(chat.eos_ids),
        "stop": list(params.stop),
        "detokenize": bool(params.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    } | ({"logit_bias": dict.fromkeys(chat.never_sampled, -100.0)} if chat.never_sampled else {})
