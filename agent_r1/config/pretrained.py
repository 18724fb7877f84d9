"""What a run needs from a model before its weights load."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from transformers import AutoConfig

from agent_r1.errors import ConfigError

TRUST_KEY = "actor_rollout_ref.model.trust_remote_code"


def hub_name(path: str) -> str:
    """The model's name on Hugging Face, without the `:peft:<tokens>` that Tinker adds for a longer context."""
    return path if Path(path).is_dir() else re.sub(r":peft(:\d+)?$", "", path)


def absolute_path(path: str) -> str:
    """A model's folder as an absolute path, or its hub name. Workers and LoRA checkpoints need it from anywhere."""
    path = hub_name(path)
    return str(Path(path).resolve()) if Path(path).is_dir() else path


def load_model_config(path: str, key: str, trust_remote_code: bool = False) -> Any:
    path = hub_name(path)
    if Path(path, "adapter_config.json").is_file() and not Path(path, "config.json").is_file():
        raise ConfigError(
            f"{key}: there is no config.json in '{path}', which holds an adapter. Give its base model, and the adapter "
            "as actor_rollout_ref.model.lora_adapter_path, or merge the two with `agent-r1 export`."
        )
    if path.startswith(("/", ".", "~")) and not Path(path, "config.json").is_file():
        raise ConfigError(f"{key}: there is no config.json in '{path}'. Give a transformers model folder.")
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, HFValidationError) as error:
        raise_if_untrusted(path, error)
        raise ConfigError(
            f"{key}: cannot load '{path}'. Give a model's name on Hugging Face or a folder that holds one, and check "
            f"your connection and access.\n{str(error).strip().splitlines()[0]}"
        ) from error


def raise_if_untrusted(path: str, error: Exception) -> None:
    """Raise a ConfigError if the error is about trust_remote_code. transformers has no error class for that."""
    if "trust_remote_code=True" in str(error):
        raise ConfigError(
            f"'{path}' loads only by running Python code that comes with it. If you trust that code, set "
            f"{TRUST_KEY}=true, or give `agent-r1 export` --trust-remote-code."
        ) from error
