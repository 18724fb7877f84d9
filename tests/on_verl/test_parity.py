"""From the same weights and the same recorded steps, verl and the local back end make the same update."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends import choice
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.registry import load_module
from agent_r1.trainer.update import Updater
from tests.helpers import tiny
from tests.helpers.support import WITH_VARIANTS, configure, make_row
from tests.helpers.updates import batch, episode, train_on

COMMON = [
    *("data={max_prompt_length:16,max_response_length:56}", "actor.ppo_max_token_len_per_gpu=16"),
    *("actor.optim={lr:1e-3,lr_warmup_steps:2}", "critic.optim.lr=1e-2", "rollout.temperature=0.8"),
    *("actor.kl_loss_coef=0.5", "algorithm.kl_ctrl.kl_coef=0.5", "model.dtype=float32"),
]
OWN_LOSS = """
from agent_r1.algorithms import register_policy_loss

@register_policy_loss("squared")
def squared(tokens, config):
    return tokens.advantages * tokens.logprobs**2, {"depth": -tokens.logprobs}
"""


def recorded_steps():
    """11 steps, which merge into 7 rows: one episode is there twice, and another rewrites its history."""
    episodes = [*batch(), episode("b", 0, [4], 0.9)]
    episodes[-1].id = "b:2"
    episodes[2].steps[2].prompt_ids = [8, 8]
    return episodes


def has_critic(config):
    return ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None


def as_backend(learners, config):
    return SimpleNamespace(
        policy=learners.policy,
        critic=learners.critic if has_critic(config) else None,
        reference_logprobs=learners.reference_logprobs,
    )


def assert_same_updates(config, local, verl, episodes=recorded_steps):
    """Twice, so that the second update starts away from the reference, and from a critic that is not zero."""
    updaters = [Updater(config, as_backend(each, config), 10, pytest.fail) for each in (local, verl)]
    for step in (1, 2):
        expected, found = (train_on(updater, episodes(), step) for updater in updaters)
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    return found


@pytest.fixture
def settings(machine, tiny_model):
    return lambda *overrides: configure(*machine.overrides, f"model.path={tiny_model}", *COMMON, *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"algorithm={algorithm}" for algorithm in [*WITH_VARIANTS, "sft"]),
        "algorithm=ppo actor.ppo_epochs=2 actor.ppo_mini_batch_size=1 model.train_only=[self_attn]",
        "algorithm=gspo actor.entropy_coeff=0.1 model.enable_gradient_checkpointing=true",
        "algorithm=steppo actor.ppo_micro_batch_size_per_gpu=3 critic.ppo_micro_batch_size_per_gpu=2 "
        "rollout.log_prob_micro_batch_size_per_gpu=4 actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=5",
        "algorithm=ppo model.use_prefix_tree=false actor.entropy_coeff=0.1",
        "algorithm=steppo model.use_prefix_tree=false actor.ppo_micro_batch_size_per_gpu=3",
        "algorithm=ppo model={use_prefix_tree:false,use_remove_padding:false} critic.model.use_remove_padding=false",
        "algorithm=ppo actor.fsdp_config={param_offload:true,optimizer_offload:true}",
        "algorithm.rollout_correction.rollout_is=token",
    ],
)
def test_one_rank(settings, one_rank, chat, overrides):
    config = settings(*overrides.split())
    verl = one_rank(config)
    with closing(LocalLearners(config, chat, has_critic(config), print)) as local:
        assert assert_same_updates(config, local, verl)["actor/grad_norm"] > 0
    assert bool(verl.notices) == ("use_prefix_tree" in overrides)


def test_a_batch_without_loss_still_takes_its_optimizer_step(settings, one_rank, chat):
    config = settings("actor.use_kl_loss=false", "actor.optim.weight_decay=10")
    rows, verl = [make_row([5, 6], [7, 8])], one_rank(config)
    with closing(LocalLearners(config, chat, False, pytest.fail)) as local:
        before = verl.policy.score(rows)
        assert assert_same_updates(config, local, verl, lambda: batch()[-2:])["actor/grad_norm"] == 0
        np.testing.assert_allclose(verl.policy.score(rows), local.policy.score(rows), atol=1e-4)
    assert np.abs(verl.policy.score(rows)[0] - before[0]).max() > 1e-3


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_checkpoint_resumes_and_opens_in_transformers(settings, one_rank, tiny_model, tmp_path, lora_rank):
    config = settings("algorithm=ppo", f"model.lora_rank={lora_rank}", "actor.optim.lr=1e-2")
    prompt, reply = [5, 6, 7], [8, 9, 10]
    rows, first = [make_row(prompt, reply)], one_rank(config)

    def update(verl, step):
        return train_on(Updater(config, as_backend(verl, config), 10, pytest.fail), recorded_steps(), step)

    def plain(folder):
        return tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(folder), prompt, reply, 0.8).detach()

    update(first, 1)
    first.worker.save(tmp_path)
    np.testing.assert_allclose(first.policy.score(rows)[0], plain(tmp_path / "huggingface"), atol=1e-4)
    np.testing.assert_allclose(first.reference_logprobs(rows)[0], plain(tiny_model), atol=1e-4)
    assert (plain(tmp_path / "huggingface") - plain(tiny_model)).abs().max() > 0.01
    assert np.abs(first.critic.score(rows)[0]).min() > 0
    second = one_rank(config)
    second.worker.load(tmp_path)
    for step in (2, 3):
        assert update(second, step) == pytest.approx(update(first, step), rel=1e-5, abs=1e-6)


def test_a_starting_adapter_is_the_policy_and_the_reference(settings, one_rank, tiny_model, chat, tmp_path):
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=["v_proj"], lora_dropout=0.5, init_lora_weights=False)
    start = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).eval()
    start.save_pretrained(tmp_path)
    config = settings("actor.use_kl_loss=true", "model.lora_rank=4", f"model.lora_adapter_path={tmp_path}")
    verl = one_rank(config)
    with closing(LocalLearners(config, chat, False, pytest.fail)) as local:
        assert assert_same_updates(config, local, verl)["actor/grad_norm"] > 0
    expected = tiny.plain_logprobs(start, [5, 6], [7, 8], 0.8).detach()
    np.testing.assert_allclose(verl.reference_logprobs([make_row([5, 6], [7, 8])])[0], expected, atol=1e-4)


def test_two_ranks_with_an_odd_number_of_steps(settings, machine, chat, tmp_path):
    (tmp_path / "own_loss.py").write_text(OWN_LOSS)
    load_module(str(tmp_path / "own_loss.py"))
    ranks = [f"trainer.n_gpus_per_node={machine.ranks}", "rollout.name=transformers"]
    own = settings(*ranks, "algorithm=steppo", "actor.policy_loss.loss_mode=squared")
    assert sum(len(each.steps) for each in recorded_steps()) % 2
    with (
        closing(LocalLearners(own, chat, True, pytest.fail)) as local,
        choice.opened(own, chat, True, tmp_path, pytest.fail) as backend,
    ):
        verl = backend.learners
        for algorithm in ("grpo", "steppo"):
            assert assert_same_updates(settings(*ranks, f"algorithm={algorithm}"), local, verl)["actor/grad_norm"] > 0
        assert assert_same_updates(own, local, verl)["actor/depth"] > 0
        # One rank has nothing but a filler.
        assert_same_updates(own, local, verl, lambda: [episode("a", 0, [3, 2], 1.0)])
