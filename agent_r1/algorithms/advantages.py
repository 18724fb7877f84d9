"""Advantage estimators. docs/algorithms.md gives the formulas."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Literal

import numpy as np

from agent_r1.algorithms.graph import distances_to_goal
from agent_r1.config.algorithms import AlgorithmConfig, GiGPOConfig
from agent_r1.errors import RunError
from agent_r1.registry import Registry

GROUP_EPSILON = 1e-6
WHITEN_EPSILON = 1e-8
GRAPH_REWARD = 10
ROUNDING_NOISE = 1e-12


@dataclass(frozen=True)
class RewardedStep:
    """A step as an estimator sees it."""

    token_rewards: np.ndarray
    """The reward of each trained token: the step's score on the last one, less any KL penalty on each."""
    values: np.ndarray | None = None
    """The critic's values: one for the step, or one per trained token."""
    anchor: str | None = None
    next_anchor: str | None = None
    """On an episode's last step, the state that it led to, if the environment has shown one."""


@dataclass(frozen=True)
class RewardedTrajectory:
    """A trajectory as an estimator sees it. Those with an equal `group` are attempts at the same thing."""

    id: str
    group: Hashable
    steps: Sequence[RewardedStep]
    is_correct: bool | None = None

    @property
    def step_rewards(self) -> np.ndarray:
        return np.array([step.token_rewards.sum() for step in self.steps])


@dataclass(frozen=True)
class Estimate:
    """An estimator's result, with an entry per step in batch order: one number for the step, or one per token."""

    advantages: Sequence[float | np.ndarray] | np.ndarray
    returns: Sequence[float | np.ndarray] | np.ndarray | None = None
    """The critic's targets, shaped like the values."""
    metrics: dict[str, float] = field(default_factory=dict)


Unit = Literal["step", "token"]
Batch = Sequence[RewardedTrajectory]
EstimatorFunction = Callable[[Batch, AlgorithmConfig], Estimate]


@dataclass(frozen=True)
class Estimator:
    estimate: EstimatorFunction
    critic: Unit | None
    needs_group: bool
    discounts: Unit | None


ESTIMATORS: Registry[Estimator] = Registry("advantage estimator")


def register_estimator(
    name: str, *, critic: Unit | None = None, needs_group: bool = False, discounts: Unit | None = None
) -> Callable[[EstimatorFunction], EstimatorFunction]:
    """Register an advantage estimator as `algorithm.adv_estimator=name`.

    `critic` asks for a value per step or per token. `discounts` says whether it applies `gamma` per step or per token,
    so that the penalty for an episode without an answer is not discounted away.
    """

    def decorate(function: EstimatorFunction) -> EstimatorFunction:
        ESTIMATORS.add(name, Estimator(function, critic, needs_group, discounts))
        return function

    return decorate


@register_estimator("grpo", needs_group=True)
def grpo(batch: Batch, config: AlgorithmConfig) -> Estimate:
    return Estimate(_compare_outcomes(batch, _standardize if config.norm_adv_by_std_in_grpo else _center))


@register_estimator("rloo", needs_group=True)
def rloo(batch: Batch, config: AlgorithmConfig) -> Estimate:
    return Estimate(_compare_outcomes(batch, lambda group: _center(group) * len(group) / max(len(group) - 1, 1)))


@register_estimator("reinforce", discounts="step")
def reinforce(batch: Batch, config: AlgorithmConfig) -> Estimate:
    return Estimate(_whiten(_rewards_to_go(batch, config.gamma)))


@register_estimator("reinforce_plus_plus", discounts="token")
def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> Estimate:
    returns = np.concatenate([_discounted_sums(_timeline(trajectory), config.gamma) for trajectory in batch])
    return Estimate(_by_step(_whiten(returns), batch))


@register_estimator("gigpo", needs_group=True, discounts="step")
def gigpo(batch: Batch, config: AlgorithmConfig) -> Estimate:
    compare = _standardize if config.gigpo.mode == "mean_std_norm" else _center
    states = _step_groups(batch, config.gigpo)
    step_term = _within_groups(_rewards_to_go(batch, config.gamma), states, compare)
    return Estimate(
        _compare_outcomes(batch, compare) + config.gigpo.step_advantage_w * step_term,
        metrics={"gigpo/step_group_size": len(states) / len(set(states))},
    )


@register_estimator("graphgpo", needs_group=True)
def graphgpo(batch: Batch, config: AlgorithmConfig) -> Estimate:
    states = iter(_step_groups(batch, GiGPOConfig()))
    paths: list[list[Hashable]] = []
    for each in batch:
        if each.is_correct is None:
            raise RunError(f"GraphGPO must know whether {each.id} has won. Report `acc` or `success` with the reward.")
        end = each.steps[-1].next_anchor
        paths.append([*(next(states) for _ in each.steps), (each.group, end) if end is not None else each.id])
    rewards: dict[Hashable, float] = {}
    for group in {each.group for each in batch}:
        own = [(each, path) for each, path in zip(batch, paths, strict=True) if each.group == group]
        edges = [edge for _, path in own for edge in pairwise(path)]
        distances = distances_to_goal(edges, [path[-1] for each, path in own if each.is_correct])
        rewards |= {target: GRAPH_REWARD * config.graphgpo.decay ** distances[target] for _, target in edges}
    scores = np.array([rewards[state] for path in paths for state in path[1:]])
    step_term = _within_groups(scores, (state for path in paths for state in path[:-1]), _standardize)
    return Estimate(_compare_outcomes(batch, _standardize) + config.graphgpo.step_advantage_w * step_term)


@register_estimator("gae", critic="step", discounts="step")
def step_gae(batch: Batch, config: AlgorithmConfig) -> Estimate:
    raw = np.concatenate([_gae(trajectory.step_rewards, _values([trajectory]), config) for trajectory in batch])
    centered = _center(raw)
    return Estimate(centered / (np.sqrt(_variance(centered)) + WHITEN_EPSILON), returns=raw + _values(batch))


@register_estimator("token_gae", critic="token", discounts="token")
def token_gae(batch: Batch, config: AlgorithmConfig) -> Estimate:
    raw = np.concatenate([_gae(_timeline(trajectory), _values([trajectory]), config) for trajectory in batch])
    return Estimate(_by_step(_whiten(raw), batch), returns=_by_step(raw + _values(batch), batch))


@register_estimator("imitation")
def imitation(batch: Batch, config: AlgorithmConfig) -> Estimate:
    return Estimate(np.ones(sum(len(trajectory.steps) for trajectory in batch)))


@register_estimator("none")
def no_advantage(batch: Batch, config: AlgorithmConfig) -> Estimate:
    """Zero advantages, for learning from a teacher alone."""
    return Estimate(np.zeros(sum(len(trajectory.steps) for trajectory in batch)))


def is_uniform(scores: np.ndarray) -> bool:
    """Whether the scores are all equal but for rounding, as 0.1 + 0.2 and 0.3 are."""
    return bool(np.ptp(scores) <= ROUNDING_NOISE * np.abs(scores).max())


def _center(scores: np.ndarray) -> np.ndarray:
    return np.zeros_like(scores) if is_uniform(scores) else scores - scores.mean()


def _variance(centered: np.ndarray) -> float:
    return float(np.square(centered).sum()) / max(len(centered) - 1, 1)


def _standardize(scores: np.ndarray) -> np.ndarray:
    centered = _center(scores)
    return centered / (np.sqrt(_variance(centered)) + GROUP_EPSILON)


def _whiten(scores: np.ndarray) -> np.ndarray:
    centered = _center(scores)
    return centered / np.sqrt(_variance(centered) + WHITEN_EPSILON)


def _within_groups(
    scores: np.ndarray, groups: Iterable[Hashable], compare: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    result = np.empty_like(scores)
    for indices in members.values():
        result[indices] = compare(scores[indices])
    return result


def _compare_outcomes(batch: Batch, compare: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each step's advantage from comparing total rewards within a group, in which each trajectory counts once."""
    outcomes = np.array([trajectory.step_rewards.sum() for trajectory in batch], dtype=np.float64)
    advantages = _within_groups(outcomes, (trajectory.group for trajectory in batch), compare)
    return np.repeat(advantages, [len(trajectory.steps) for trajectory in batch])


def _discounted_sums(terms: np.ndarray, discount: float) -> np.ndarray:
    sums, running = np.empty(len(terms)), 0.0
    for index in reversed(range(len(terms))):
        sums[index] = running = terms[index] + discount * running
    return sums


def _rewards_to_go(batch: Batch, gamma: float) -> np.ndarray:
    return np.concatenate([_discounted_sums(trajectory.step_rewards, gamma) for trajectory in batch])


def _timeline(trajectory: RewardedTrajectory) -> np.ndarray:
    return np.concatenate([step.token_rewards for step in trajectory.steps])


def _by_step(per_token: np.ndarray, batch: Batch) -> list[np.ndarray]:
    return np.split(per_token, np.cumsum([len(step.token_rewards) for each in batch for step in each.steps])[:-1])


def _values(batch: Batch) -> np.ndarray:
    return np.concatenate([np.asarray(step.values, np.float64) for trajectory in batch for step in trajectory.steps])


def _gae(rewards: np.ndarray, values: np.ndarray, config: AlgorithmConfig) -> np.ndarray:
    deltas = rewards + config.gamma * np.append(values[1:], 0.0) - values
    return _discounted_sums(deltas, config.gamma * config.lam)


def _step_groups(batch: Batch, config: GiGPOConfig) -> list[tuple[Hashable, str]]:
    """Per step, its trajectory's group and the anchor that stands for its state."""
    leaders: dict[Hashable, list[str]] = defaultdict(list)
    leader_of: dict[tuple[Hashable, str | None], str] = {}
    # Similar is not transitive, so clusters form in an order that does not depend on the batch's.
    for trajectory in sorted(batch, key=lambda trajectory: trajectory.id):
        for index, step in enumerate(trajectory.steps):
            if step.anchor is None:
                raise RunError(
                    f"GiGPO needs an anchor on every step, as GraphGPO does, but step {index} of {trajectory.id} has "
                    "none. Set extra_fields['anchor_obs'] on the step to a description of the state before the action."
                )
            if (trajectory.group, step.anchor) not in leader_of:
                leader_of[trajectory.group, step.anchor] = _join(leaders[trajectory.group], step.anchor, config)
    return [(each.group, leader_of[each.group, step.anchor]) for each in batch for step in each.steps]


def _join(leaders: list[str], anchor: str, config: GiGPOConfig) -> str:
    if config.enable_similarity:
        for leader in leaders:
            matcher = SequenceMatcher(None, anchor, leader)
            if all(ratio() >= config.similarity_thresh for ratio in (matcher.quick_ratio, matcher.ratio)):
                return leader
    leaders.append(anchor)
    return anchor
