"""The GPU's sampler. Without a GPU, its kernel runs in Triton's interpreter. scripts/test_gpu.sh runs these."""

import importlib.util
import os

import pytest
import torch


@pytest.fixture(scope="package", autouse=True)
def gpu():
    """The device that stands for a GPU."""
    if not importlib.util.find_spec("triton") or not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("there is neither a GPU nor Triton's interpreter: scripts/test_gpu.sh runs these")
    return "cuda" if torch.cuda.is_available() else "cpu"
