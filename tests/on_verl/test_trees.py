"""verl's workers give the scores and gradients of plain transformers on plain rows, on a tree or without one."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    Lfm2Config,
    LlamaForCausalLM,
    MambaConfig,
)

from agent_r1.backends.verl.checks import check_model
from agent_r1.backends.verl.learner import make_learners
from agent_r1.backends.verl.settings import verl_settings
from agent_r1.errors import ConfigError
from tests.helpers import tiny
from tests.helpers.families import FAMILIES
from tests.helpers.processes import PATIENCE_SECONDS, started
from tests.helpers.support import configure, make_row

PAIRS = tiny.branching_pairs(1)
COMMON = [
    *("data={max_prompt_length:40,max_response_length:40}", "actor.ppo_max_token_len_per_gpu=80"),
    *("actor.optim.clip_grad=1e9", "critic.optim.clip_grad=1e9", "actor.entropy_coeff=0.1", "actor.use_kl_loss=true"),
    *("rollout={temperature:0.8,name:transformers}", "model.dtype=float32"),
]


def loss(batch):
    return sum((each - 1).square().sum() for each in batch.outputs.values()), {}


def gradients(worker, learner, pairs):
    """Of one update that leaves the weights as they are."""
    engine, found = worker._roles[learner.role].engine, {}

    def keep(*_):
        weights = engine.module.named_parameters()
        found.update({name: each.grad.full_tensor() for name, each in weights if each.grad is not None})

    with engine.optimizer.register_step_pre_hook(keep):
        learner.update([make_row(*pair) for pair in pairs], loss, 0.0)
    return found


def plain_gradients(model, outputs, pairs):
    model.zero_grad()
    sum((each - 1).square().sum() for pair in pairs for each in outputs(model, *pair)).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def policy_outputs(model, prompt, reply):
    log_p = tiny.plain_log_softmax(model, prompt, reply, 0.8)
    return log_p[range(len(reply)), reply], -(log_p.exp() * log_p).sum(-1)


def critic_outputs(model, prompt, reply):
    return (tiny.at_reply(lambda ids: model(ids).logits[0, :, 0], model, prompt, reply),)


def assert_scores(score, model, outputs, pairs):
    for pair, found in zip(pairs, score([make_row(*pair) for pair in pairs]), strict=True):
        np.testing.assert_allclose(found, outputs(model, *pair)[0].detach(), atol=2e-4)


def assert_gradients(found, expected):
    ours, theirs = (torch.cat([each[name].flatten().cpu() for name in expected]) for each in (found, expected))
    assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    "name", ["Qwen3-Coder", "Gemma 2", "Gemma 3, multimodal", "gpt-oss", "Granite 4 hybrid", "Qwen3.5", "LFM2"]
)
def test_a_family_takes_a_tree_or_padded_rows(name, machine, one_rank, tmp_path):
    plain = FAMILIES[name].make()
    plain.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    verl = one_rank(configure(*machine.overrides, f"model.path={tmp_path}", *COMMON))
    assert_scores(verl.reference_logprobs, plain, policy_outputs, PAIRS[:5])
    assert_gradients(gradients(verl.worker, verl.policy, PAIRS[:5]), plain_gradients(plain, policy_outputs, PAIRS[:5]))
    told = [notice.partition(",")[0] for notice in verl.notices]
    assert told == ([] if FAMILIES[name].shares == "tree" else ["The policy takes padded rows"])


def test_a_setting_that_rules_the_tree_out_is_named(machine, one_rank, tiny_model, monkeypatch):
    # verl replaces the class's own method, which later tests need back.
    monkeypatch.setattr(LlamaForCausalLM, "forward", LlamaForCausalLM.forward)
    fused = "verl.actor_rollout_ref.model.use_fused_kernels=true"
    (notice,) = one_rank(configure(*machine.overrides, f"model.path={tiny_model}", *COMMON, fused)).notices
    assert "policy takes packed rows" in notice and "use_fused_kernels" in notice


@pytest.mark.parametrize(
    ("shape", "message"), [(MambaConfig(), "Use backend=local"), (Lfm2Config(), "cannot make a critic of the lfm2")]
)
def test_a_model_that_verl_cannot_build_is_refused(shape, message, machine, tmp_path):
    shape.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        check_model(configure(*machine.overrides, f"model.path={tmp_path}", *COMMON, "algorithm=ppo"), None)


def test_two_ranks(machine, tmp_path):
    # With embeddings that are not tied, only the first rank reads the weights.
    model = tiny.save_model(tmp_path / "model", "mistral", sliding_window=6, tie_word_embeddings=False)
    overrides = [*machine.overrides, f"model.path={model}", *COMMON, "algorithm=ppo"]
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    variables |= {"DIST_INIT_METHOD": (tmp_path / "rendezvous").as_uri()}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command, logs = [sys.executable, "-m", __name__, *overrides], [tmp_path / "0.log", tmp_path / "1.log"]
    with (
        started(command, logs[0], RANK="0", LOCAL_RANK="0", **variables) as first,
        started(command, logs[1], RANK="1", LOCAL_RANK="1", **variables) as second,
    ):
        for rank, log in zip((first, second), logs, strict=True):
            assert rank.wait(PATIENCE_SECONDS) == 0, log.read_text()


def be_a_rank(config):
    """Each rank deals the rows as the driver would, and keeps its own share."""
    from agent_r1.backends.verl.worker import Worker

    settings = config.actor_rollout_ref.model
    worker = Worker(verl_settings(config), True, True, settings)

    def gathered(own):
        everyone = [None, None]
        torch.distributed.all_gather_object(everyone, own)
        return everyone

    def call(method, arguments):
        return gathered(getattr(worker, method)(*arguments[int(os.environ["RANK"])]))

    learners = make_learners(call, gathered(worker.build(Path(settings.path))), True, pytest.fail)
    policy = AutoModelForCausalLM.from_pretrained(settings.path)
    critic = AutoModelForTokenClassification.from_pretrained(settings.path, num_labels=1)
    # The critic's head starts from zero, which would leave its body without a gradient.
    learners["critic"].update([make_row(*PAIRS[0])], loss, 0.01)
    weights = worker._roles["critic"].engine.module.named_parameters()
    critic.load_state_dict({name: weight.full_tensor() for name, weight in weights})
    assert_scores(learners["reference"].score, policy, policy_outputs, PAIRS)
    for role, model, outputs in (("policy", policy, policy_outputs), ("critic", critic, critic_outputs)):
        # Several passes for each rank, and then nothing but a filler for one.
        for pairs in (PAIRS, PAIRS[:1]):
            assert_scores(learners[role].score, model, outputs, pairs)
            assert_gradients(gradients(worker, learners[role], pairs), plain_gradients(model, outputs, pairs))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    be_a_rank(configure(*sys.argv[1:]))
