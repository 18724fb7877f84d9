"""Pushing a model's folder to the Hugging Face Hub or to ModelScope."""

import os
from pathlib import Path
from typing import Any

from agent_r1.errors import AgentR1Error, RunError, install_advice

HUBS = ("huggingface", "modelscope")


def modelscope() -> Any:
    # Otherwise the SDK asks the machine's cloud metadata service for its region.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    try:
        from modelscope_hub import HubApi, HubConfig
    except ImportError:
        raise RunError(f"This needs ModelScope's SDK, modelscope-hub. {install_advice('modelscope')}") from None

    class Anonymous(HubConfig):
        def get_session_id(self) -> str:
            """A constant session id. The SDK's own identifies this installation, and is sent as telemetry."""
            return "0" * 32

    return HubApi(Anonymous())


def push(folder: Path, repository: str, hub: str, is_public: bool) -> None:
    """Upload a folder, to a repository that is private unless `is_public`. It is made if it does not exist."""
    try:
        (_to_huggingface if hub == "huggingface" else _to_modelscope)(folder, repository, is_public)
    except AgentR1Error:
        raise
    except Exception as error:  # The clients pass on the errors of whichever HTTP library they are built on.
        variable = "HF_TOKEN" if hub == "huggingface" else "MODELSCOPE_API_TOKEN"
        raise RunError(
            f"Cannot push to {repository} ({(str(error).strip() or repr(error)).splitlines()[0]}). Check its name, and "
            f"the token in {variable}. The export is whole, and `agent-r1 export {folder} --push ...` pushes it."
        ) from error


def _to_huggingface(folder: Path, repository: str, is_public: bool) -> None:
    from huggingface_hub import HfApi

    api = HfApi()
    repository = api.create_repo(repository, private=not is_public, exist_ok=True).repo_id
    _require_privacy(repository, bool(api.model_info(repository).private), is_public)
    api.upload_folder(repo_id=repository, folder_path=folder)


def _to_modelscope(folder: Path, repository: str, is_public: bool) -> None:
    api = modelscope()
    if not api.repo_exists(repository, "model"):
        api.create_repo(repository, "model", visibility="public" if is_public else "private")
    _require_privacy(
        repository, getattr(api.get_repo(repository, "model").visibility, "name", "") == "PRIVATE", is_public
    )
    api.upload_folder(repository, "model", folder, use_cache=False)


def _require_privacy(repository: str, is_private: bool, may_be_public: bool) -> None:
    if not (is_private or may_be_public):
        raise RunError(f"{repository} exists and is not private, so nothing was pushed. Add --public, or name another.")
