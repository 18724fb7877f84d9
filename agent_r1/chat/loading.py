"""A model's chat format, from its tokenizer and config."""

from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from agent_r1.chat.format import ChatFormat
from agent_r1.errors import ConfigError
from agent_r1.model.pretrained import load_model_config


def load_chat_format(path: str) -> ChatFormat:
    config = load_model_config(path, "actor_rollout_ref.model.path").get_text_config()
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the tokenizer of '{path}'. Save it beside the model.\n{error}") from error
    if not tokenizer.chat_template:
        raise ConfigError(f"'{path}' has no chat template. Use an instruct model, or add a chat_template.jinja to it.")
    eos_ids = _as_list(tokenizer.eos_token_id) + _as_list(_generation_config(path, config).eos_token_id)
    return ChatFormat(tokenizer, eos_ids, getattr(config, "max_position_embeddings", None), config.vocab_size)


def _generation_config(path: str, config: Any) -> Any:
    try:
        return GenerationConfig.from_pretrained(path)
    except OSError:
        return GenerationConfig.from_model_config(config)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
