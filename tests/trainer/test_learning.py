"""Each algorithm learns a two-step task with a delayed reward, and does not when its advantages are negated."""

from dataclasses import replace

import pytest

from agent_r1 import train
from agent_r1.algorithms import register_estimator
from agent_r1.algorithms.advantages import ESTIMATORS
from tests.helpers.doors import doors_task
from tests.helpers.support import ALGORITHMS, WITH_VARIANTS, configure, read_metrics


def register_negated(name):
    original = ESTIMATORS.get(name)

    @register_estimator(
        f"negated_{name}", critic=original.critic, needs_group=original.needs_group, discounts=original.discounts
    )
    def negated(batch, config):
        estimate = original.estimate(batch, config)
        return replace(estimate, advantages=[-advantage for advantage in estimate.advantages])


for estimator in ("grpo", "rloo", "reinforce", "reinforce_plus_plus", "gigpo", "gae", "token_gae"):
    register_negated(estimator)


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    return [*doors_task(tmp_path_factory.mktemp("doors")), "trainer.total_training_steps=36"]


def sampled_accuracy(overrides, folder):
    history = read_metrics(train(configure(*overrides, f"trainer.default_local_dir={folder}")))
    return [line["val-core/default/acc/mean@50"] for line in (history[0], history[-1])]


@pytest.mark.parametrize("algorithm", WITH_VARIANTS)
def test_learns_from_chance_to_over_ninety_percent(doors, algorithm, tmp_path):
    # CISPO takes four updates on a batch and drops no token's gradient, so at the others' rate it can overshoot.
    rate = ["actor.optim.lr=1e-3"] if algorithm == "cispo" else []
    before, after = sampled_accuracy([*doors, f"algorithm={algorithm}", *rate], tmp_path)
    assert before < 0.1 and after > 0.9


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_does_not_learn_with_negated_advantages(doors, algorithm, tmp_path):
    negated = f"algorithm.adv_estimator=negated_{configure(f'algorithm={algorithm}').algorithm.adv_estimator}"
    before, after = sampled_accuracy(
        [*doors, f"algorithm={algorithm}", negated, "trainer.total_training_steps=6"], tmp_path
    )
    assert after <= before < 0.1
