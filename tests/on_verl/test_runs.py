"""Whole runs from the example scripts, on Ray."""

import asyncio
import importlib.util
import json
import os
import signal
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import cli
from agent_r1.backends.verl.cluster import SOCKET_OFFSET
from agent_r1.registry import load_module
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers.processes import (
    PATIENCE_SECONDS,
    is_running,
    listening_addresses,
    run_to_end,
    script,
    started,
    wait_for,
)
from tests.helpers.support import expand, read_metrics, read_rollouts
from tests.helpers.tiny import assert_sampled_by, plain_logprobs, save_model
from tests.helpers.viewer import assert_opens


def assert_agreement(folder, policy, step, machine):
    """By the run's own measure, and by plain transformers on the checkpoint that sampled this step."""
    for line in read_metrics(folder)[1:]:
        assert line["rollout/logprob_gap"] < machine.sampler_tolerance and line["rollout/errors"] == 0
    rows = read_rollouts(folder, f"train_{step:06d}")
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(policy), rows, 0.7, 10 * machine.sampler_tolerance)


def test_a_run_resumes_after_a_worker_dies_and_saves_on_a_signal_to_its_group(machine, tiny_run, tmp_path, capsys):
    folder, log = tmp_path / "run", tmp_path / "log"
    common = [*tiny_run, *machine.overrides, f"trainer.n_gpus_per_node={machine.ranks}"]
    common += ["rollout.temperature=0.7", "trainer={save_freq:1,test_freq:2,max_actor_ckpt_to_keep:-1}"]
    with started(script("steppo", *common, "trainer.total_training_steps=1000"), log) as run:
        wait_for(lambda: (folder / "checkpoints/step_2").exists() or run.poll() is not None)
        assert run.poll() is None, log.read_text()
        family = run.children(recursive=True)
        # vLLM's own rendezvous listens on every interface.
        ours = [member for member in family if not member.name().startswith("VLLM")]
        assert listening_addresses(ours) == {"127.0.0.1"}
        ranks = [member for member in family if member.name().startswith("ray::Worker")]
        assert len(ranks) == machine.ranks
        ranks[-1].kill()
        assert run.wait(PATIENCE_SECONDS) == 1
    assert "Error: A worker died while" in log.read_text() and "Traceback" not in log.read_text()
    wait_for(lambda: not any(map(is_running, family)))

    saved = max(int(path.name.removeprefix("step_")) for path in folder.glob("checkpoints/step_*"))
    unsaved = "trainer={total_training_steps:1000,save_freq:1000}", "agent.isolation=auto"
    with started(script("steppo", *common, *unsaved), log) as run:
        wait_for(lambda: f"Resuming from step {saved}" in log.read_text() or run.poll() is not None)
        wait_for(lambda: (folder / "metrics.jsonl").read_text().count("\n") > saved + 2 or run.poll() is not None)
        family = run.children(recursive=True)
        # As `timeout` does.
        run.terminate()
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait(PATIENCE_SECONDS) == 128 + signal.SIGTERM, log.read_text()
    assert not any(map(is_running, family)) and json.loads((folder / "status.json").read_text())["state"] == "stopped"
    steps = [line["step"] for line in read_metrics(folder)]
    assert steps == list(range(len(steps))) and steps[-1] >= saved + 2
    assert f"Stopped and saved at step {steps[-1]}" in log.read_text() and "Traceback" not in log.read_text()
    assert (folder / f"checkpoints/step_{steps[-1]}/huggingface").is_dir()
    assert all(line["actor/grad_norm"] > 0 for line in read_metrics(folder)[1:])
    assert_agreement(folder, folder / f"checkpoints/step_{saved}/huggingface", saved + 1, machine)

    assert main(expand([*common, "algorithm=steppo", "backend=local", "trainer.n_gpus_per_node=1"])) == 1
    assert "holds a run with backend=verl" in capsys.readouterr().err
    if machine.ranks > 1:
        assert main(expand([*common, "algorithm=steppo", "trainer.n_gpus_per_node=1"])) == 1
        assert "trainer.n_gpus_per_node=2, not 1" in capsys.readouterr().err


@pytest.mark.skipif("AGENT_R1_TEST_SAMPLER" in os.environ, reason="these nodes have no GPU")
def test_lora_with_a_teacher_on_a_running_cluster_of_two_nodes(machine, tiny_run, two_nodes, tmp_path):
    address, variables = two_nodes
    teacher = save_model(tmp_path / "teacher", seed=5)
    folder, log = tmp_path / "run", tmp_path / "log"
    common = [*tiny_run, *machine.overrides, f"trainer.ray_address='{address}'", "model.lora_rank=4"]
    common += ["rollout={temperature:0.7,tensor_model_parallel_size:2,stop:e}", "trainer.save_freq=1"]
    common += ["agent.isolation=cluster", f"teacher.model.path={teacher}"]
    status, shown = run_to_end(script("grpo", *common, "trainer.nnodes=4"), log, **variables)
    assert status == 1 and "needs 4 nodes" in shown, shown
    status, shown = run_to_end(script("grpo", *common, "trainer.nnodes=2"), log, **variables)
    assert status == 0, shown
    assert cli.main(["export", str(folder / "checkpoints/step_1"), str(tmp_path / "merged")]) == 0
    assert_agreement(folder, tmp_path / "merged", 2, machine)
    assert read_metrics(folder)[2]["actor/kl_loss"] > 0
    master = AutoModelForCausalLM.from_pretrained(teacher)
    gaps = [
        torch.tensor(row["logprobs"]) - plain_logprobs(master, row["prompt_ids"], row["response_ids"], 0.7)
        for row in read_rollouts(folder, "train_000002")
    ]
    assert read_metrics(folder)[2]["teacher/kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-3)
    assert_opens(folder, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.nnodes=2", "needs a running Ray cluster"),
        ("trainer={device:cuda,n_gpus_per_node:64} rollout.name=transformers", "asks for 64 GPUs, but torch finds"),
        ("trainer={device:cpu,n_gpus_per_node:3} rollout.tensor_model_parallel_size=3", "4 attention heads"),
        ("verl.actor_rollout_ref.rollout.max_model_len=9", "less than the 517 tokens"),
        ("verl.actor_rollout_ref.actor.ppo_max_token_len_per_gpu=9", "less than the 517 tokens"),
        ("verl.actor_rollout_ref.rollout.data_parallel_size=2", "does not fit evenly"),
        ("verl.critic.fsdp.ulysses_sequence_parallel_size=2", "does not divide the 1 ranks"),
        ("verl.actor_rollout_ref.actor.ulysses_sequence_parallel_size=2", "does not divide the 1 ranks"),
        ("verl.actor_rollout_ref.rollout.temperature=0.5", "would reach only the trainer"),
        ("verl.actor_rollout_ref.actor.strategy=megatron", "can only be fsdp2"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(machine, tiny_run, overrides, message, capsys, monkeypatch):
    monkeypatch.setattr("agent_r1.backends.verl.cluster.connected", lambda config: pytest.fail("Ray was started"))
    assert main(expand([*tiny_run, *machine.overrides, *overrides.split()])) == 1
    assert message in capsys.readouterr().err


def test_our_keys_and_those_under_verl_reach_verls_own_classes(tiny_run):
    from verl.utils.config import omega_conf_to_dataclass

    from agent_r1.backends.verl.settings import verl_settings
    from tests.helpers.support import configure

    config = configure(
        *(*tiny_run, "backend=verl", "trainer={device:cuda,n_gpus_per_node:4}", "model.dtype=bfloat16"),
        "rollout={gpu_memory_utilization:0.7,tensor_model_parallel_size:2}",
        *("actor.fsdp_config.param_offload=true", "critic.model.fsdp_config.optimizer_offload=true"),
        *("actor.optim.betas=[0.5,0.6]", "verl.actor_rollout_ref.rollout.engine_kwargs.vllm.block_size=32"),
    )
    settings = verl_settings(config)
    roles = settings.actor_rollout_ref
    rollout, actor, critic = map(omega_conf_to_dataclass, (roles.rollout, roles.actor, settings.critic))
    assert (rollout.name, rollout.gpu_memory_utilization, rollout.tensor_model_parallel_size) == ("vllm", 0.7, 2)
    assert (rollout.n_gpus_per_node, rollout.max_model_len, rollout.response_length) == (4, 517, 5)
    assert rollout.engine_kwargs["vllm"] == {"block_size": 32, "gdn_prefill_backend": "triton"}
    assert list(actor.optim.betas) == [0.5, 0.6]
    assert actor.engine.param_offload and critic.engine.optimizer_offload and not critic.engine.param_offload


def test_a_receiver_that_fails_ends_the_weight_transfer_with_its_cause(monkeypatch, tmp_path_factory):
    """verl's own sender, called as its adapter for vLLM calls it."""
    from agent_r1.backends.verl import weight_transfer

    folder = Path(importlib.util.find_spec("verl").origin).parent / "workers/rollout/vllm_rollout"
    transfer = load_module(str(folder / "bucketed_weight_transfer.py"))
    monkeypatch.setattr(weight_transfer, "SILENCE_SECONDS", 10 * PATIENCE_SECONDS)

    class Adapter:
        zmq_handle = f"ipc://{tmp_path_factory.mktemp('z')}/rank-1.sock"

        async def _execute_method(self, method, non_block):
            failed = Future()
            failed.set_exception(MemoryError("in vLLM"))
            return SimpleNamespace(future=lambda: failed)

        async def update_weights(self, weights):
            await self._execute_method("update_weights_from_ipc", non_block=True)
            await transfer.BucketedWeightSender(self.zmq_handle, 1, use_shm=True).async_send_weights(weights)

    weight_transfer.guard(adapter := Adapter())
    assert adapter.zmq_handle.endswith(f"/rank-{int(os.environ[SOCKET_OFFSET]) + 1}.sock")
    with pytest.raises(MemoryError, match="in vLLM"):
        asyncio.run(adapter.update_weights([]))
