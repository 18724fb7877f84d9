"""Real verl and Ray. AGENT_R1_TEST_SAMPLER=vllm, or =transformers, moves these tests from the CPU to GPUs."""

import importlib.util
import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends.verl.cluster import LOOPBACK, NO_TELEMETRY, verl_environment
from agent_r1.backends.verl.learner import make_learners
from agent_r1.backends.verl.settings import verl_settings
from agent_r1.chat.loading import load_chat_format
from tests.helpers import tiny
from tests.helpers.processes import started, wait_for
from tests.helpers.support import configure

TWO_NODES = """
import pathlib, signal, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=2, num_gpus=0, node_ip_address="127.0.0.1", include_dashboard=False)
pathlib.Path(sys.argv[1]).write_text(cluster.address)
signal.pause()
"""


@dataclass(frozen=True)
class Machine:
    ranks: int
    overrides: list[str]
    sampler_tolerance: float


@pytest.fixture(scope="package", autouse=True)
def machine():
    if not importlib.util.find_spec("verl"):
        pytest.skip("verl is not installed: scripts/test_verl.sh runs these")
    sampler = os.environ.get("AGENT_R1_TEST_SAMPLER")
    if sampler:
        on_gpus = ["backend=verl", "trainer.device=cuda", f"rollout.name={sampler}", "model.dtype=bfloat16"]
        found = Machine(min(2, torch.cuda.device_count()), on_gpus, 0.03)
    else:
        found = Machine(2, ["backend=verl"], 1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in verl_environment(configure(*found.overrides)).items():
            patch.setenv(name, value)
        yield found


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    """With heads that vLLM's kernels take, and with dropout, which training must switch off."""
    shape = {"head_dim": 64, "attention_dropout": 0.3, "initializer_range": 0.1, "tie_word_embeddings": True}
    return tiny.save_model(tmp_path_factory.mktemp("tiny"), **shape)


@pytest.fixture(scope="package")
def chat(tiny_model):
    return load_chat_format(str(tiny_model))


@pytest.fixture
def two_nodes(tmp_path):
    """A Ray cluster of two nodes on loopback, in a home that keeps Ray from asking which cloud it is in."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    variables = LOOPBACK | NO_TELEMETRY | {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "a" * 64, "RAY_AUTH_MODE": "token"}
    address, log = tmp_path / "address", tmp_path / "nodes.log"
    with started([sys.executable, "-c", TWO_NODES, address], log, **variables) as nodes:
        wait_for(lambda: (address.exists() and address.read_text()) or nodes.poll() is not None)
        assert nodes.poll() is None, log.read_text()
        yield address.read_text(), variables


@pytest.fixture(scope="module")
def one_rank(machine, tmp_path_factory):
    """verl's worker in this process, with no Ray."""
    folder = tmp_path_factory.mktemp("rank")
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    variables |= {"DIST_INIT_METHOD": (folder / "rendezvous").as_uri()}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

    def build(config):
        from agent_r1.backends.verl.worker import Worker

        config = config.model_copy(deep=True)
        config.actor_rollout_ref.rollout.name = "transformers"
        actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
        with_critic, notices = ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None, []
        worker = Worker(verl_settings(config), config.needs_reference, with_critic, model)
        learners = make_learners(
            lambda method, arguments: [getattr(worker, method)(*arguments[0])],
            [worker.build(folder)],
            actor.entropy_coeff > 0,
            notices.append,
        )
        return SimpleNamespace(
            worker=worker,
            policy=learners["policy"],
            critic=learners.get("critic"),
            reference_logprobs=learners["reference"].score,
            notices=notices,
        )

    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield build
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
