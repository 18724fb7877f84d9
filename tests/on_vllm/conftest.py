"""Real vLLM: as verl's replica where verl is installed, else as a server. AGENT_R1_TEST_SAMPLER=vllm takes GPUs."""

import importlib.util
import os
from dataclasses import dataclass

import pytest
import torch

from agent_r1.chat.loading import load_chat_format
from tests.helpers import tiny

ON_GPUS = "AGENT_R1_TEST_SAMPLER" in os.environ


@dataclass(frozen=True)
class Route:
    on_verl: bool
    tolerance: float = 0.1 if ON_GPUS else 1e-4

    def overrides(self, width=1):
        width = min(width, torch.cuda.device_count()) if ON_GPUS else width
        verl = ["backend=verl", "rollout.name=vllm", f"trainer.n_gpus_per_node={width}"]
        device = ["trainer.device=cuda", "model.dtype=bfloat16", "rollout.seed_requests=true"] if ON_GPUS else []
        own = verl if self.on_verl else ["rollout.server=start"]
        return [*own, *device, f"rollout.tensor_model_parallel_size={width}"]


@pytest.fixture(scope="package", autouse=True)
def route():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed: scripts/test_vllm.sh and test_verl.sh run these")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        yield Route(importlib.util.find_spec("verl") is not None)


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    """With heads that vLLM's kernels take."""
    return tiny.save_model(
        tmp_path_factory.mktemp("tiny"), head_dim=64, initializer_range=0.1, tie_word_embeddings=True
    )


@pytest.fixture(scope="package")
def chat(tiny_model):
    return load_chat_format(str(tiny_model))
