"""A model's chat format, from its tokenizer and config."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from agent_r1.chat import templates
from agent_r1.chat.format import ChatFormat, check_template_arguments
from agent_r1.chat.vision import Vision
from agent_r1.config.pretrained import hub_name, load_model_config
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify

PROBE = "Is this shown?"
MODEL = "actor_rollout_ref.model"


def load_chat_format(path: str, config: Config | None = None, notify: Notify = lambda message: None) -> ChatFormat:
    config, path = config or Config(), hub_name(path)
    settings = config.actor_rollout_ref.model
    whole = load_model_config(_base_of(path), f"{MODEL}.path", settings.trust_remote_code)
    model = whole.get_text_config()
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the tokenizer of '{path}'. Save it beside the model.\n{error}") from error
    template = _own_template(settings.custom_chat_template) or tokenizer.chat_template or _processors_template(path)
    if not template:
        notify(
            f"'{path}' has no chat template, so turns are headed `User:` and `Assistant:`. "
            f"For another, set {MODEL}.custom_chat_template."
        )
        adds_bos = tokenizer.bos_token_id in tokenizer.encode("")
        template = "{{ bos_token }}" * adds_bos + templates.FOR_BASE_MODELS
    tokenizer.chat_template = _with_arguments(
        templates.as_one(template), config.data.apply_chat_template_kwargs, notify
    )
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        if whole is not model and not _shows(tokenizer, PROBE) and _shows(tokenizer, [{"type": "text", "text": PROBE}]):
            tokenizer.chat_template = templates.taking_texts(tokenizer.chat_template)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template has a mistake in line {error.lineno}: {error}. Check {MODEL}.custom_chat_template."
        ) from error
    except TemplateError:
        pass  # It may insist on a system message, which is for the tasks to bring.
    eos_ids = _as_list(tokenizer.eos_token_id) + _as_list(_generation_config(_base_of(path), model).eos_token_id)
    context_length = getattr(model, "max_position_embeddings", None)
    vision = next(filter(None, (Vision.of(each, whole, settings) for each in (path, _base_of(path)))), None)
    blindness = (
        f"'{path}' takes only text here. Set {MODEL}.path to a SmolVLM, Qwen-VL, Qwen3.5 or Gemma 3 with its processor."
    )
    if not config.backend_spec.takes_images:
        vision, blindness = None, f"the {config.backend} back end takes only text. Choose another."
    is_hermes = settings.tool_format == "hermes"
    return ChatFormat(tokenizer, eos_ids, context_length, model.vocab_size, is_hermes, vision, blindness)


def _shows(tokenizer: Any, content: Any) -> bool:
    return PROBE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)


def _base_of(path: str) -> str:
    """The base model of an adapter's folder, which has no config of its own, or else the path itself."""
    adapter = Path(path, "adapter_config.json")
    is_adapter = adapter.is_file() and not Path(path, "config.json").is_file()
    return hub_name(json.loads(adapter.read_bytes())["base_model_name_or_path"]) if is_adapter else path


def _own_template(setting: str | None) -> str | None:
    if setting == "compact":
        return templates.COMPACT
    if setting is None or "{{" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{MODEL}.custom_chat_template must be a Jinja template, or its file: {error}") from error


def _processors_template(path: str) -> str | None:
    """The template in the processor's chat_template.json, where some multimodal models keep theirs."""
    file = cached_file(path, "chat_template.json", _raise_exceptions_for_missing_entries=False)
    return file and json.loads(Path(file).read_bytes())["chat_template"]


def _with_arguments(template: str, arguments: dict[str, Any], notify: Notify) -> str:
    try:
        check_template_arguments(arguments)
    except ValueError as error:
        raise ConfigError(f"data.apply_chat_template_kwargs: {error}. Remove it.") from None
    if unused := [name for name in arguments if name not in template]:
        notify(f"The chat template makes no use of {', '.join(unused)} in data.apply_chat_template_kwargs.")
    return templates.with_defaults(template, arguments)


def _generation_config(path: str, config: Any) -> Any:
    try:
        return GenerationConfig.from_pretrained(path)
    except OSError:
        return GenerationConfig.from_model_config(config)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
