"""DAPO, Dr. GRPO, CISPO, CAPO and GraphGPO, on examples that were worked out by hand."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import train
from agent_r1.algorithms import RewardedStep, RewardedTrajectory, register_policy_loss
from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.errors import RunError
from tests.helpers import tiny
from tests.helpers.support import configure, read_metrics
from tests.helpers.updates import Harness, assert_close, batch, episode, gradient, train_on


def walk(name, states, won, group="task"):
    """A trajectory through these states. After the last step it is in the last of them."""
    steps = [RewardedStep(np.zeros(1), None, state) for state in states[:-1]]
    steps[-1] = replace(steps[-1], token_rewards=np.array([float(won)]), next_anchor=states[-1])
    return RewardedTrajectory(name, group, steps, won)


def step_term(trajectories, **settings):
    config = AlgorithmConfig(graphgpo=settings)
    graph, plain = (ESTIMATORS.get(name).estimate(trajectories, config).advantages for name in ("graphgpo", "grpo"))
    return graph - plain


def test_graphgpo_credits_a_good_step_of_an_episode_that_lost():
    # The distances are w=1, y=2 and x=3, and z has no path, so 4. From x, steps earn 10 * 0.1**2 twice, and 0.001.
    walks = [walk("a", "xyw", True), walk("b", "xyz", False), walk("c", "xz", False)]
    assert step_term(walks) == pytest.approx([0.5773, 0.7071, 0.5773, -0.7071, -1.1547], abs=1e-3)
    assert step_term(walks, step_advantage_w=2) == pytest.approx(2 * step_term(walks))
    assert step_term([*walks, walk("d", "zw", True, "another task")])[:5] == pytest.approx(step_term(walks))


def test_graphgpo_uses_the_state_after_the_last_step():
    # Only that state shows that b was cut short on the right way.
    walks = [walk("a", "xyw", True), walk("b", "xy", False), walk("c", "xx", False)]
    assert step_term(walks) == pytest.approx([0.5773, 0, 0.5773, -1.1547], abs=1e-3)


def test_graphgpo_has_nothing_to_say_without_a_win_and_refuses_without_verdicts():
    lost = [walk("a", "xyz", False), walk("b", "xz", False)]
    assert not step_term(lost).any()
    with pytest.raises(RunError, match="whether a has won"):
        step_term([replace(lost[0], is_correct=None), lost[1]])


def test_dapo_charges_replies_in_the_last_fifth_of_the_limit(tiny_model, chat):
    harness = Harness(tiny_model, chat, "algorithm=dapo", "data.max_response_length=50")
    episodes = [episode("a", number, [length], 1.0) for number, length in enumerate([10, 40, 43, 50])]
    harness.updater.compute_advantages(episodes, 1, True)
    rewards = np.array([1, 1, 0.7, 0])
    expected = (rewards - rewards.mean()) / rewards.std(ddof=1)
    assert [each.steps[0].advantage for each in episodes] == pytest.approx(expected, abs=1e-4)


def always_wrong(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) / 100, "acc": 0}


@pytest.mark.parametrize(("metric", "played"), [("acc", 9), ("advantage", 3)])
def test_dapo_replaces_groups_by_their_correctness_whatever_the_reward(tiny_run, metric, played):
    reward = f"custom_reward_function={{path:{__name__},name:always_wrong}}"
    settings = "algorithm=dapo", f"algorithm.filter_groups.metric={metric}", "trainer.total_training_steps=1"
    line = read_metrics(train(configure(*tiny_run, reward, *settings, "rollout.n=8")))[-1]
    assert line["rollout/groups_played"] == played and line["actor/updates"] == 3


@pytest.mark.parametrize("recipe", ["countdown", "alfworld", "paper_search"])
@pytest.mark.parametrize("profile", ["cpu", "cluster"])
def test_no_recipe_changes_what_a_name_stands_for(recipe, profile):
    dapo, dr_grpo = (
        configure(f"recipe={recipe}", f"profile={profile}", f"algorithm={name}") for name in ("dapo", "dr_grpo")
    )
    actor = dapo.actor_rollout_ref.actor
    assert (actor.clip_ratio_low, actor.clip_ratio_high, actor.loss_agg_mode) == (0.2, 0.28, "token-mean")
    assert dr_grpo.actor_rollout_ref.actor.loss_agg_mode == "seq-mean-token-sum-norm"
    assert not (dr_grpo.algorithm.norm_adv_by_std_in_grpo or dapo.needs_reference or dr_grpo.needs_reference)


def test_capos_second_update_has_the_gradient_of_the_formula(tiny_model, chat):
    settings = "actor={ppo_epochs:2,use_kl_loss:false,ppo_max_token_len_per_gpu:20,clip_ratio:0.9,optim:{lr:1e-4}}"
    harness = Harness(tiny_model, chat, "algorithm=capo", settings)
    models = []
    harness.backend.policy.optimizer.register_step_pre_hook(
        lambda *_: models.append(copy.deepcopy(harness.model.state_dict()))
    )
    train_on(harness.updater, episodes := batch(), 1)
    old, new = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in models)
    new.load_state_dict(models[1])
    steps = [step for each in episodes for step in each.steps]
    gaps = [
        tiny.plain_logprobs(new, step.prompt_ids, step.response_ids)
        - tiny.plain_logprobs(old, step.prompt_ids, step.response_ids).detach()
        for step in steps
    ]
    mean = torch.cat(gaps).mean().detach()
    ratios = torch.stack([(mean + (gap - mean).sum() / len(gap) ** 0.5).exp() for gap in gaps])
    assert abs(mean) > 1e-3 and 0.1 < ratios.min() < ratios.max() < 1.9
    (-ratios * torch.tensor([step.advantage for step in steps])).mean().backward()
    assert_close(harness.gradients[1], gradient(new))


given = []


@register_policy_loss("notes_its_settings", clip_range=(0.1, 0.3))
def notes_its_settings(tokens, config):
    given.append((config.clip_ratio_low, config.clip_ratio_high, config.policy_loss.args))
    return -tokens.advantages * tokens.logprobs, {}


def test_a_users_loss_is_given_the_clip_range_and_its_own_settings(tiny_model, chat):
    loss = "actor.policy_loss={loss_mode:notes_its_settings,args:{beta:2}}"
    train_on(Harness(tiny_model, chat, loss, "actor.clip_ratio_high=0.5").updater, batch(), 1)
    assert given[-1] == (0.1, 0.5, {"beta": 2})
