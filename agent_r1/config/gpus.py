"""What the machine says of its GPUs, which torch may be unable to use."""

import os
import subprocess

ANSWER_SECONDS = 30


def nvidia_driver() -> str | None:
    """The NVIDIA driver's version, or None if nvidia-smi finds no GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, text=True, timeout=ANSWER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip().partition("\n")[0] or "of an unknown version"


def why_torch_sees_no_gpu() -> str | None:
    """Why torch cannot use this machine's GPU, with the remedy, or None if there is no GPU."""
    import torch

    if (driver := nvidia_driver()) is None:
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides this machine's GPUs. Unset it to use them."
    if torch.version.cuda is None:
        return f"This machine has a GPU, but torch {torch.__version__} is built for CPUs. Install a CUDA build of it."
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and cannot use this machine's NVIDIA "
        f"driver {driver}. Upgrade the driver, or install a torch for the CUDA version that nvidia-smi shows."
    )
