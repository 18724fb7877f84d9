"""Exporting a checkpoint as a plain transformers folder, checked against the trained policy's log-probs."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from agent_r1.chat.turn_end import stop_at_turn_end
from agent_r1.chat.vision import PROCESSOR_FILES, copy_processor
from agent_r1.config.pretrained import absolute_path, load_model_config
from agent_r1.engine.frozen_weights import dequantized
from agent_r1.engine.models import copy_weights, load_model
from agent_r1.engine.multimodal import is_multimodal
from agent_r1.engine.reference_logprobs import (
    FINGERPRINT_FILE,
    HAS_CHANGED,
    Fingerprint,
    read_fingerprint,
    trial_tokens,
)
from agent_r1.errors import ConfigError, Notify

WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json", "config.json", "adapter_config.json", "README.md")


def export_policy(
    policy: Path, output: Path, origin: str | None, dtype: str | None, trust_remote_code: bool, notify: Notify
) -> float:
    """Export a checkpoint's policy, and return the export's log-prob gap. `origin` is the run's starting model."""
    is_adapter = (policy / "adapter_config.json").is_file()
    if is_adapter:
        from agent_r1.engine.adapters import base_of, load_adapter, merged

        origin = origin or base_of(policy)
        model = load_adapter(_base_as_trained(origin, policy, trust_remote_code), str(policy))
    else:
        model = load_model(str(policy), "cpu", trust_remote_code, complete=True)
    has_tokenizer = (policy / "tokenizer_config.json").is_file()
    tokenizer_path = str(policy) if has_tokenizer or not origin else absolute_path(origin)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path, trust_remote_code=trust_remote_code)
    trained = _as_trained(model, policy, tokenizer, notify)

    whole = merged(model) if is_adapter else _in_original_architecture(model, origin, trust_remote_code, notify)
    is_copy = not is_adapter and whole is model and dtype is None
    shutil.copytree(
        policy,
        output,
        ignore=shutil.ignore_patterns(FINGERPRINT_FILE, *(() if is_copy else WEIGHT_FILES)),
        dirs_exist_ok=True,
    )
    if dtype == "bfloat16":
        # Before rounding, whose tolerance would hide a small fault.
        _compare(whole, trained, "float32", f"The model made from {policy}", "Please report this as a bug.")
    if not is_copy:
        whole.to(getattr(torch, dtype or "float32")).save_pretrained(output)
    if not has_tokenizer:
        tokenizer.save_pretrained(output)
    stop_at_turn_end(output, tokenizer)
    if is_multimodal(whole.config):
        _add_processor(origin, output, notify)
    del model, whole

    remedy = "Export it in float32." if dtype == "bfloat16" else "Please report this as a bug."
    written = load_model(str(output), "cpu", trust_remote_code, complete=True)
    return _compare(written, trained, dtype or "float32", f"The export of {policy}", remedy)


def _base_as_trained(origin: str, policy: Path, trust_remote_code: bool) -> Any:
    """Load an adapter's base model, with the quantization errors that the adapter was trained around."""
    quantization = recorded.quantization if (recorded := read_fingerprint(policy)) else None
    base = load_model(origin, "cpu", trust_remote_code, quantization=quantization)
    return dequantized(base, quantization) if quantization else base


def _as_trained(model: Any, policy: Path, tokenizer: Any, notify: Notify) -> Fingerprint:
    """The checkpoint's log-probs in float32, once they agree with what the learner recorded."""
    if recorded := read_fingerprint(policy):
        _compare(model, recorded, recorded.dtype, f"The checkpoint in {policy}", HAS_CHANGED)
    else:
        notify(f"{policy} has no {FINGERPRINT_FILE}, so its stored weights stand in for the policy that trained.")
    tokens = recorded.tokens if recorded else trial_tokens(tokenizer)
    return Fingerprint(tokens, _logprobs(model, tokens, 1.0).tolist(), 1.0, "float32")


def _in_original_architecture(model: Any, origin: str | None, trust_remote_code: bool, notify: Notify) -> Any:
    """Put a text-only checkpoint, such as an older one of Qwen3.5, back into its original multimodal model."""
    if not model.config.model_type.endswith("_text"):
        return model
    stays = f"If this {type(model).__name__} was part of a multimodal model, the export lacks the rest"
    if origin is None:
        notify(f"{stays}. To include it, export the checkpoint from within its run folder.")
        return model
    try:
        original = load_model_config(origin, "actor_rollout_ref.model.path", trust_remote_code)
    except ConfigError as error:
        notify(f"{stays}. {error}")
        return model
    if not is_multimodal(original):
        return model
    whole = load_model(origin, "cpu", trust_remote_code)
    copy_weights(model, whole)
    return whole


def _add_processor(origin: str | None, output: Path, notify: Notify) -> None:
    if origin:
        copy_processor(origin, output)
    if not any((output / name).is_file() for name in PROCESSOR_FILES):
        notify(f"Found no processor, which vLLM needs. Copy the original model's {PROCESSOR_FILES[1]} into the export.")


@torch.no_grad()
def _logprobs(model: Any, tokens: list[int], temperature: float) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(logits)), tokens[1:]]


def _compare(model: Any, expected: Fingerprint, dtype: str, subject: str, remedy: str) -> float:
    return expected.gap(_logprobs(model, expected.tokens, expected.temperature).numpy(), dtype, subject, remedy)
