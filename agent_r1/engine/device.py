"""Helpers for avoiding host-device synchronization on a GPU."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SYNC_WARNING = "called a synchronizing"


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without blocking. From unpinned memory, it would wait for all earlier kernels."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def waits_for_device(work: Callable[[], object]) -> bool:
    """Whether `work` synchronizes with the GPU. torch also reports other threads' syncs, which are ignored."""
    own_thread, waits = threading.get_ident(), []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *details: Any) -> None:
            if SYNC_WARNING not in str(message):
                show(message, *details)
            elif threading.get_ident() == own_thread:
                waits.append(message)

        warnings.showwarning = note  # type: ignore[assignment]
        warnings.filterwarnings("always", f".*{SYNC_WARNING}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return bool(waits)
