"""What a run needs from a model before its weights load."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from transformers import AutoConfig

from agent_r1.errors import ConfigError


def absolute_path(path: str) -> str:
    """For a model that is a folder: workers, and whoever opens a LoRA checkpoint, may stand in another."""
    return str(Path(path).resolve()) if Path(path).is_dir() else path


def load_model_config(path: str, key: str) -> Any:
    if path.startswith(("/", ".", "~")) and not Path(path, "config.json").is_file():
        raise ConfigError(f"{key}: there is no config.json in '{path}'. Give a transformers model folder.")
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError, HFValidationError) as error:
        raise ConfigError(
            f"{key}: cannot load '{path}'. Give a model's name on Hugging Face or a folder that holds one, and check "
            f"your connection and access.\n{str(error).splitlines()[0]}"
        ) from error
