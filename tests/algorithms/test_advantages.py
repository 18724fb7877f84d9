import random

import numpy as np
import pytest

from agent_r1.algorithms import RewardedStep, RewardedTrajectory
from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.errors import RunError

NAMES = ["grpo", "rloo", "reinforce", "reinforce_plus_plus", "gigpo", "gae", "token_gae"]


def trajectory(name, rewards, values=None, anchors=None, group="task"):
    columns = zip(rewards, values or [0.0] * len(rewards), anchors or ["s"] * len(rewards), strict=True)
    return RewardedTrajectory(
        name, group, [RewardedStep(np.atleast_1d(r) * 1.0, np.atleast_1d(v), a) for r, v, a in columns]
    )


def estimate(name, batch, **settings):
    return ESTIMATORS.get(name).estimate(batch, AlgorithmConfig(**{"gamma": 0.9, "lam": 0.8, **settings}))


EXAMPLE = [
    trajectory("a", [0, 0, 1], [0.5, 0.6, 0.8], "xyz"),
    trajectory("b", [0, 0], [0.5, 0.3], "xy"),
    trajectory("c", [1], [0.5], "x"),
]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("gae", {}, [0.4251, 0.5179, 0.3428, -1.4244, -1.0250, 1.1635]),
        ("grpo", {}, [0.5773, 0.5773, 0.5773, -1.1547, -1.1547, 0.5773]),
        ("grpo", {"norm_adv_by_std_in_grpo": False}, [0.3333, 0.3333, 0.3333, -0.6667, -0.6667, 0.3333]),
        ("rloo", {}, [0.5, 0.5, 0.5, -1, -1, 0.5]),
        ("reinforce", {}, [0.3959, 0.5818, 0.7883, -1.2771, -1.2771, 0.7883]),
        ("gigpo", {}, [0.9665, 1.2845, 0.5773, -2.2908, -1.8618, 1.3243]),
        ("gigpo", {"gigpo": {"mode": "mean_norm"}}, [0.5400, 0.7833, 0.3333, -1.2700, -1.1167, 0.7300]),
    ],
)
def test_worked_examples(name, settings, expected):
    assert estimate(name, EXAMPLE, **settings).advantages == pytest.approx(expected, abs=1e-4)


def test_gigpo_step_term_and_its_weight():
    doubled, plain = (estimate("gigpo", EXAMPLE, gigpo={"step_advantage_w": w}) for w in (2, 1))
    assert doubled.advantages - plain.advantages == pytest.approx(
        [0.3892, 0.7071, 0, -1.1361, -0.7071, 0.7469], abs=1e-4
    )
    assert plain.metrics == {"gigpo/step_group_size": 2.0}


def test_step_gae_targets():
    assert estimate("gae", EXAMPLE).returns == pytest.approx([0.7301, 0.8640, 1, 0.0540, 0, 1], abs=1e-4)


def test_token_gae_runs_across_steps():
    result = estimate("token_gae", [trajectory("a", [[0, 0], [0, 1]], [[0.5, 0.4], [0.6, 0.8]])])
    np.testing.assert_allclose(result.advantages, [[-1.2658, 1.0826], [0.4149, -0.2317]], atol=1e-4)
    np.testing.assert_allclose(result.returns, [[0.5977, 0.7301], [0.8640, 1]], atol=1e-4)


def test_reinforce_plus_plus_discounts_per_token_across_steps_and_whitens_over_tokens():
    batch = [trajectory("a", [[0, -0.5], [2]]), trajectory("b", [[0, 1]], group="another")]
    # At gamma 0.5 the returns are [0.25, 0.5, 2] and [0.5, 1]: their mean is 0.85, and their deviation 0.6982.
    advantages = estimate("reinforce_plus_plus", batch, gamma=0.5).advantages
    assert [len(step) for step in advantages] == [2, 1, 2]
    np.testing.assert_allclose(np.concatenate(advantages), [-0.8593, -0.5013, 1.6471, -0.5013, 0.2148], atol=1e-4)


def test_a_trajectory_counts_once_however_many_steps_it_has():
    batch = [trajectory("long", [0, 0, 1]), trajectory("short", [0])]
    assert estimate("grpo", batch, norm_adv_by_std_in_grpo=False).advantages.tolist() == [0.5, 0.5, 0.5, -0.5]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3, 0.3], [1e6 / 3] * 7, [1.0]])
def test_a_uniform_group_or_a_group_of_one_gives_exactly_zero(name, rewards):
    batch = [trajectory(str(index), [reward]) for index, reward in enumerate(rewards)]
    assert not np.hstack(estimate(name, batch).advantages).any()


def test_one_outlier_gives_bounded_advantages():
    batch = [trajectory(str(index), [reward]) for index, reward in enumerate([0.35] * 7 + [0.95])]
    assert estimate("grpo", batch).advantages == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(10))
def test_order_changes_nothing_and_all_is_finite(name, seed):
    rng = random.Random(seed)
    batch = []
    for index in range(rng.randint(1, 14)):
        steps = range(rng.randint(1, 4))
        rewards = [rng.choice([0, 0, 0.1, 1, -1e5]) for _ in steps]
        anchors = ["".join(rng.choices("ab", k=5)) for _ in steps]
        batch.append(trajectory(str(index), rewards, [rng.random() for _ in steps], anchors, rng.randrange(3)))

    def by_step(trajectories):
        result = estimate(name, trajectories, gigpo={"enable_similarity": True, "similarity_thresh": 0.7})
        keys = [(each.id, index) for each in trajectories for index in range(len(each.steps))]
        return dict(zip(keys, np.hstack(result.advantages), strict=True))

    assert np.isfinite(list(by_step(batch).values())).all()
    assert by_step(rng.sample(batch, len(batch))) == pytest.approx(by_step(batch), abs=1e-9)


def test_anchors_group_within_a_task_and_by_similarity_only_when_asked():
    room = "You are in the kitchen, and you see a table, a sink and a fridge"
    batch = [
        trajectory("a", [1], anchors=[room + "."]),
        trajectory("b", [0], anchors=[room + "!"]),
        trajectory("c", [0.5], anchors=["A garden"]),
        trajectory("d", [9], anchors=[room + "."], group="other task"),
    ]
    exact, similar = (estimate("gigpo", batch, gigpo={"mode": "mean_norm", "enable_similarity": on}) for on in (0, 1))
    assert exact.advantages.tolist() == [0.5, -0.5, 0, 0]
    assert similar.advantages.tolist() == [1, -1, 0, 0]


def test_gigpo_refuses_a_step_without_an_anchor():
    with pytest.raises(RunError, match="step 1 of a has none"):
        estimate("gigpo", [trajectory("a", [0, 1], anchors=["x", None])])
