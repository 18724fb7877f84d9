"""Whether an episode is correct, and what it earns if it ends without an answer. Both depend on the reward's scale."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from agent_r1.trajectory import CORRECTNESS_KEYS, Episode, Termination

ROUNDING = 1e-9
ALL_KEYS = frozenset(key for keys in CORRECTNESS_KEYS for key in keys)


@dataclass
class RewardScale:
    """What a run has seen of one source's rewards. A single episode's 0 or 1 says nothing of the scale."""

    is_zero_to_one: bool = True
    states_correctness: bool = False
    counts: list[str] = field(default_factory=list)
    """The correctness keys that have left the range 0 to 1, as a count of tests `passed` does, and are ignored."""
    lowest_last_reward: float = 0.0
    lowest_penalties: float = 0.0
    """The lowest sum of penalties. Like the field above, it covers answered training episodes, and is at most 0."""

    @property
    def has_accuracy(self) -> bool:
        return self.states_correctness or self.is_zero_to_one

    def judge(self, episodes: Sequence[Episode]) -> None:
        """Learn the scale from these episodes, and set whether each is correct."""
        scored = [each for each in episodes if not each.error and not each.outcome.is_mistake]
        found = {
            key
            for episode in scored
            for key in ALL_KEYS.intersection(episode.metrics) - {"acc"}
            if not 0 <= episode.metrics[key] <= 1
        }
        self.counts = sorted(found.union(self.counts))
        self.is_zero_to_one &= all(_fits_zero_to_one(each) for each in episodes if not each.error)
        for episode in scored:
            stated = (self._stated(claims) for claims in (episode.outcome.claims, episode.metrics))
            episode.outcome.stated = next((each for each in stated if each is not None), None)
            self.states_correctness |= episode.outcome.stated is not None
        for episode in episodes:
            episode.is_correct = self._is_correct(episode)

    def _stated(self, claims: Mapping[str, float]) -> bool | None:
        for keys in CORRECTNESS_KEYS:
            if values := [claims[key] for key in keys if key in claims and key not in self.counts]:
                return min(values) >= 1 - ROUNDING
        return None

    def _is_correct(self, episode: Episode) -> bool | None:
        outcome = episode.outcome
        if outcome.stated is not None:
            return outcome.stated
        if not self.has_accuracy:
            return None
        return self.is_zero_to_one and not outcome.is_mistake and (outcome.reward or 0.0) >= 1 - ROUNDING

    def charge_unanswered(self, episodes: Sequence[Episode]) -> None:
        """Penalize each episode without an answer, down to the reward that the worst answer would have given it."""
        for outcome in (each.outcome for each in episodes if not each.error and each.outcome.answered):
            self.lowest_last_reward = min([self.lowest_last_reward, *outcome.last_rewards])
            self.lowest_penalties = min([self.lowest_penalties, *outcome.penalties])
        for episode in episodes:
            if not episode.error and episode.outcome.is_charged:
                _add_reward(episode, (charge := self._charge(episode)) - episode.outcome.charge)
                episode.outcome.charge = charge

    def _charge(self, episode: Episode) -> float:
        outcome = episode.outcome
        # A penalty that the last step already has is not paid twice.
        charge = self.lowest_last_reward - min(0.0, max(outcome.last_rewards))
        if episode.termination != Termination.MAX_STEPS:
            # Where steps cost something, ending early would otherwise save that cost.
            charge = min(charge, self.lowest_penalties - max(outcome.penalties))
        return min(0.0, charge, outcome.empty_answer_reward)


@dataclass
class RewardScales:
    """The reward scale of each task source of a run."""

    by_source: dict[str, RewardScale] = field(default_factory=dict)

    def settle(self, episodes: Sequence[Episode], is_validation: bool) -> None:
        """Set a batch's `is_correct` and no-answer penalties. It may be called again with more of the batch."""
        groups = defaultdict(list)
        for episode in episodes:
            groups[episode.task.source_name].append(episode)
        for source, own in groups.items():
            scale = self.by_source.setdefault(source, RewardScale())
            scale.judge(own)
            # On a copy, so that validating never changes what is trained.
            (replace(scale) if is_validation else scale).charge_unanswered(own)


def record_outcome(episode: Episode, has_reward: bool = True) -> None:
    """Record the rewards as user code gave them, before a group reward or a no-answer penalty is added."""
    outcome = episode.outcome
    rewards = [[step.reward for step in each.steps] for each in episode.policy_trajectories] or [[0.0]]
    outcome.reward = episode.reward if has_reward else None
    outcome.last_rewards = [each[-1] for each in rewards]
    outcome.penalties = [sum(min(0.0, reward) for reward in each) for each in rewards]
    # A first verdict, for a group reward to read.
    RewardScale().judge([episode])


def _fits_zero_to_one(episode: Episode) -> bool:
    outcome = episode.outcome
    if outcome.empty_answer_reward < 0:
        return False
    if outcome.is_mistake:
        return True
    return outcome.reward is not None and 0 <= outcome.reward <= 1 + ROUNDING and not any(outcome.penalties)


def _add_reward(episode: Episode, reward: float) -> None:
    if episode.score is not None:
        episode.score += reward
    for trajectory in episode.policy_trajectories:
        trajectory.steps[-1].reward += reward
        trajectory.reward = None if trajectory.reward is None else trajectory.reward + reward
