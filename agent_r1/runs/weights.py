"""Fingerprints of the weights that a run starts from, or learns from."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from xxhash import xxh3_64

from agent_r1.config.schema import Config
from agent_r1.data.digests import digest

POLICY = "actor_rollout_ref.model.path"
ADAPTER = "actor_rollout_ref.model.lora_adapter_path"
CRITIC = "critic.model.path"
TEACHER = "teacher.model.path"
PATTERNS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "*.safetensors")
"""The patterns of weight files, in the order of preference when loading: a folder may hold several forms."""
BLOCK_BYTES = 2**20


def named_models(config: Config) -> dict[str, str]:
    model = config.actor_rollout_ref.model
    paths = {POLICY: model.path, ADAPTER: model.lora_adapter_path}
    paths |= {CRITIC: config.critic.model.path, TEACHER: config.teacher.model.path}
    return {key: path for key, path in paths.items() if path}


def weight_fingerprints(models: Mapping[str, str]) -> dict[str, str]:
    """The fingerprint of each model whose weights are on this machine. An unchanged file is read once per process."""
    files = {key: _weight_files(name) for key, name in models.items()}
    return {key: digest([_file_digest(file, _stamp(file)) for file in own]) for key, own in files.items() if own}


def _weight_files(name: str) -> list[Path]:
    if not (folder := Path(name).expanduser()).is_dir():
        try:
            cached = [try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json")]
        except HFValidationError:
            return []
        if not (found := [file for file in cached if isinstance(file, str)]):
            return []
        folder = Path(found[0]).parent
    return next((files for pattern in PATTERNS if (files := sorted(folder.glob(pattern)))), [])


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _file_digest(file: Path, stamp: tuple[int, ...]) -> str:
    with file.open("rb", buffering=0) as content:
        state, block = xxh3_64(), memoryview(bytearray(BLOCK_BYTES))
        while size := content.readinto(block):
            state.update(block[:size])
    return state.hexdigest()
