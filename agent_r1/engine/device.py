"""Working with a GPU without waiting for it."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SYNC_WARNING = "called a synchronizing"


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array on the device. A copy from ordinary memory would first wait for all the kernels before it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def waits_for_device(work: Callable[[], object]) -> bool:
    """Whether the work reads a result on the host. torch reports that of every thread, such as a retriever's."""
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
