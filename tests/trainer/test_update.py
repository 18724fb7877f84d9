"""Whole updates, from recorded episodes to gradients, against the mathematics written out on plain transformers."""

import copy
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1.errors import RunError
from agent_r1.trainer.update import Updater
from tests.helpers import tiny
from tests.helpers.support import WITH_VARIANTS, make_row
from tests.helpers.updates import Harness, assert_close, batch, each_token_once, episode, gradient, train_on

MODES = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def aggregate(rows, mode):
    total = sum(row.sum() for row in rows)
    return {
        "token-mean": total / sum(map(len, rows)),
        "seq-mean-token-mean": sum(row.mean() for row in rows) / len(rows),
        "seq-mean-token-sum": total / len(rows),
        "seq-mean-token-sum-norm": total / len(rows) / 64,
    }[mode]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("entropy_coeff", "kl_coef"), [(0, 0), (0.1, 0.5)])
def test_grpo_gradient_equals_the_formula(tiny_model, chat, mode, entropy_coeff, kl_coef):
    settings = [f"actor.loss_agg_mode={mode}", f"actor.entropy_coeff={entropy_coeff}", f"actor.kl_loss_coef={kl_coef}"]
    harness = Harness(
        tiny_model, chat, "rollout.temperature=0.6", "actor.ppo_max_token_len_per_gpu=20", *settings
    ).drift()
    reference = AutoModelForCausalLM.from_pretrained(tiny_model)
    plain = copy.deepcopy(reference)
    plain.load_state_dict(harness.model.state_dict())
    outcomes = torch.tensor([1.0, 0.0, 0.1])
    advantages = [*((outcomes - outcomes.mean()) / (outcomes.std() + 1e-6)), 0, 0]
    rows = []
    for each, advantage in zip(batch(), advantages, strict=True):
        for step in each.steps:
            log_p = tiny.plain_log_softmax(plain, step.prompt_ids, step.response_ids, 0.6)
            chosen = log_p[range(len(log_p)), step.response_ids]
            gap = chosen - tiny.plain_logprobs(reference, step.prompt_ids, step.response_ids, 0.6).detach()
            kl = ((-gap).exp() + gap - 1).clamp(-10, 10)
            surrogate = -advantage * (chosen - chosen.detach()).exp()
            rows.append(surrogate + entropy_coeff * (log_p.exp() * log_p).sum(-1) + kl_coef * kl)
    loss = aggregate(rows, mode)
    loss.backward()

    metrics = train_on(harness.updater, batch(), 1)
    assert_close(harness.gradients[0], gradient(plain))
    assert metrics["actor/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["actor/grad_norm"] == pytest.approx(gradient(plain).norm().item(), rel=1e-4)


@pytest.mark.parametrize("algorithm", WITH_VARIANTS)
def test_split_order_and_tree_change_nothing(tiny_model, chat, algorithm):
    variants = [[], ["actor.ppo_max_token_len_per_gpu=1"], ["model.use_prefix_tree=false"]]
    results = []
    for index, variant in enumerate(variants):
        harness = Harness(tiny_model, chat, f"algorithm={algorithm}", *variant).drift()
        metrics = train_on(harness.updater, random.Random(index).sample(batch(), 5), 1)
        results.append((harness.gradients[0], metrics))
    for other_gradient, other_metrics in results[1:]:
        assert_close(other_gradient, results[0][0])
        assert other_metrics == pytest.approx(results[0][1], rel=1e-4, abs=1e-5)


def test_rows_without_loss_are_not_computed(tiny_model, chat):
    counts = []
    for episodes in (batch(), batch()[:3]):
        harness = Harness(tiny_model, chat, "actor.use_kl_loss=false")
        train_on(harness.updater, episodes, 1)
        counts.append(harness.backend.take_metrics()["tokens/policy"])
    assert counts[0] == counts[1] == 4 + 1 + (5 + 1 + 49) + (3 + 1 + 1 + 1 + 4 + 1 + 1)


def test_every_step_trains_once_per_epoch_and_later_updates_are_clipped(tiny_model, chat):
    harness = Harness(tiny_model, chat, "actor.ppo_mini_batch_size=1", "actor.ppo_epochs=3", "actor.optim.lr=0.02")
    sizes, update = [], harness.backend.policy.update
    harness.backend.policy.update = lambda rows, *rest: sizes.append(len(rows)) or update(rows, *rest)
    metrics = train_on(harness.updater, batch(), 1)
    assert [sorted(sizes[start : start + 2]) for start in (0, 2, 4)] == [[3, 7]] * 3
    assert metrics["actor/pg_clipfrac"] > 0


@pytest.mark.parametrize(("size", "expected"), [(2, [4, 4, 2]), (5, [10]), ("null", [10])])
def test_a_mini_batch_of_steps_holds_size_times_n_of_them_in_any_order_of_episodes(tiny_model, chat, size, expected):
    def mini_batches(episodes):
        settings = [f"actor={{ppo_mini_batch_size:{size},ppo_mini_batch_unit:steps}}", "rollout.n=2"]
        harness = Harness(tiny_model, chat, "algorithm=steppo", *settings)
        seen, update = [], harness.backend.policy.update

        def record(rows, *rest):
            seen.append({tuple(row.tokens) for row in rows})
            return update(rows, *rest)

        harness.backend.policy.update = record
        metrics = train_on(harness.updater, episodes, 1)
        assert metrics["actor/updates"] == metrics["critic/updates"] == len(expected)
        return seen

    seen = mini_batches(batch())
    assert list(map(len, seen)) == expected and seen == mini_batches(batch()[::-1])
    assert set().union(*seen) == {(*step.prompt_ids, *step.response_ids) for each in batch() for step in each.steps}


def test_the_step_ratio_acts_once_mini_batches_count_steps(tiny_model, chat):
    def clipped_share(unit):
        settings = f"actor={{ppo_mini_batch_size:1,ppo_mini_batch_unit:{unit},optim:{{lr:0.01}}}}"
        harness = Harness(tiny_model, chat, "algorithm=gspo", "rollout.n=3", settings)
        return train_on(harness.updater, batch()[:3], 1)["actor/pg_clipfrac"]

    assert clipped_share("tasks") == 0 < clipped_share("steps")


def test_kl_in_the_reward_charges_the_sum_over_tokens(tiny_model, chat):
    harness = Harness(tiny_model, chat, "algorithm=rloo", "algorithm.kl_ctrl.kl_coef=0.3").drift()
    reference = AutoModelForCausalLM.from_pretrained(tiny_model)
    plain = copy.deepcopy(reference)
    plain.load_state_dict(harness.model.state_dict())
    episodes = batch()[3:]

    def total_logprob(model, each):
        return sum(tiny.plain_logprobs(model, step.prompt_ids, step.response_ids).sum().item() for step in each.steps)

    charges = [0.3 * (total_logprob(plain, each) - total_logprob(reference, each)) for each in episodes]
    train_on(harness.updater, episodes, 1)
    assert episodes[0].steps[0].advantage == pytest.approx(charges[1] - charges[0], abs=1e-4)


@pytest.mark.parametrize("term", ["kl", "entropy", "teacher"])
def test_a_stale_batch_gives_the_gradient_that_the_policys_own_samples_would(tiny_model, chat, term):
    settings = ["trainer.max_staleness=1", "algorithm.rollout_correction.rollout_is_threshold=1e9"]
    settings += ["rollout.temperature=0.7", f"actor.kl_loss_coef={int(term == 'kl')}", "actor.entropy_target=6"]
    harness = Harness(tiny_model, chat, *settings, f"actor.entropy_coeff={int(term == 'entropy')}").drift()
    if term == "teacher":
        teacher = Harness(tiny_model, chat, *settings).backend.policy
        harness.updater = Updater(harness.config, harness.backend, 10, print, teacher)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model)
    plain = copy.deepcopy(reference)
    plain.load_state_dict(harness.model.state_dict())
    episodes = each_token_once(reference.config.vocab_size)

    log_p, log_ref = (
        tiny.plain_log_softmax(model, episodes[0].steps[0].prompt_ids, [0], 0.7) for model in (plain, reference)
    )
    entropy = -(log_p.exp() * log_p).sum()
    # On the policy's own samples, the gradient of k3 is that of the KL divergence in the other direction.
    losses = {
        "kl": (log_ref.exp() * (log_ref - log_p)).sum(),
        "entropy": -(1 - entropy.item() / 6) * entropy,
        "teacher": (log_p.exp() * (log_p - log_ref)).sum(),
    }
    losses[term].backward()
    train_on(harness.updater, episodes, 1)
    assert_close(harness.gradients[0], gradient(plain))


def test_groups_are_by_task_and_trajectory_name(tiny_model, chat):
    roles = [("solver", 1.0), ("solver", 0.0), ("judge", 10.0), ("judge", 14.0)]
    episodes = [episode("a", index, [2], reward, name) for index, (name, reward) in enumerate(roles)]
    train_on(Harness(tiny_model, chat, "algorithm.norm_adv_by_std_in_grpo=false").updater, episodes, 1)
    assert [each.steps[0].advantage for each in episodes] == [0.5, -0.5, -2, 2]


def test_a_masked_step_is_not_trained_but_its_reward_counts(tiny_model, chat):
    episodes = [episode("a", 0, [3, 2], 1.0), episode("a", 1, [3], 0.0)]
    episodes[0].steps[1].response_mask = [0, 0]
    train_on(Harness(tiny_model, chat, "algorithm=rloo").updater, episodes, 1)
    assert [step.advantage for step in episodes[0].steps] == [pytest.approx(1.0), None]


@pytest.mark.parametrize(("algorithm", "positions"), [("steppo", 1), ("ppo", 2)])
def test_the_critic_fits_the_returns_while_the_policy_waits_out_the_warm_up(tiny_model, chat, algorithm, positions):
    harness = Harness(tiny_model, chat, f"algorithm={algorithm}", "trainer.critic_warmup=40", "critic.optim.lr=3e-3")
    harness.updater._total_steps = 50
    episodes = [episode("a", 0, [2, 2], 1.0), episode("b", 0, [2], -0.5)]
    first = train_on(harness.updater, episodes, 1)
    assert first["critic/loss"] == pytest.approx(0.5 * (2 * positions + 0.25 * positions) / (3 * positions))
    for step in range(2, 41):
        last = train_on(harness.updater, episodes, step)
    assert [step.value for each in episodes for step in each.steps] == pytest.approx([1, 1, -0.5], abs=0.15)
    assert first["critic/explained_variance"] == 0 and 0.95 < last["critic/explained_variance"] <= 1
    assert not harness.gradients
    train_on(harness.updater, episodes, 41)
    assert len(harness.gradients) == 1


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_reference_stays_the_initial_model(tiny_model, chat, lora_rank):
    harness = Harness(tiny_model, chat, f"model.lora_rank={lora_rank}", "actor.optim.lr=0.01")
    for step in (1, 2):
        train_on(harness.updater, batch(), step)
    expected = tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model), [4, 5], [6, 7]).tolist()
    rows = [make_row([4, 5], [6, 7])]
    assert harness.backend.reference_logprobs(rows)[0] == pytest.approx(expected, abs=1e-4)
    assert harness.backend.policy.score(rows)[0] != pytest.approx(expected, abs=1e-2)


def test_a_nan_gradient_names_its_tasks_and_leaves_the_weights(tiny_model, chat):
    harness = Harness(tiny_model, chat)
    before = copy.deepcopy(harness.model.state_dict())
    harness.model.model.norm.weight.register_hook(lambda grad: grad * float("nan"))
    for step in (1, 2):
        assert train_on(harness.updater, batch()[:3], step)["actor/skipped_updates"] == 1
    assert "not finite on tasks a." in harness.warnings[0]
    with pytest.raises(RunError, match="3 updates in a row"):
        train_on(harness.updater, batch(), 3)
    torch.testing.assert_close(harness.model.state_dict(), before, atol=0, rtol=0)
