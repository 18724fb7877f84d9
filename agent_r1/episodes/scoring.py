"""Giving a played episode its rewards."""

import copy

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError
from agent_r1.flow.evaluators import FULL_REWARD, EvalOutput, load_evaluator
from agent_r1.flow.group_reward import GroupReward
from agent_r1.flow.reward import RewardFunction, finite_reward
from agent_r1.trajectory import Episode, Step


class Scorer:
    def __init__(self, config: Config) -> None:
        self._evaluator = load_evaluator(config)
        self._function = RewardFunction.from_config(config.custom_reward_function)
        self._has_function = config.custom_reward_function.path is not None
        self._needs_no_reward = config.plays_without_reward
        of_groups = config.actor_rollout_ref.rollout.agent.group_reward
        self.group_reward = GroupReward(of_groups) if of_groups and not config.imitates else None

    async def score_steps(self, episode: Episode, unscored: list[Step]) -> None:
        """For a flow whose steps carry their own rewards, or ask for the reward function's."""
        if self._evaluator:
            return await self.score_episode(episode)
        for step in [] if self._needs_no_reward else unscored:
            step.reward, extra = await self._function.score(episode.task, step.model_response)
            episode.metrics |= extra
        episode.is_correct = episode.metrics.get("acc", episode.reward) >= FULL_REWARD
        return None

    async def score_episode(self, episode: Episode) -> None:
        """A trajectory without a reward of its own gets the episode's. Either goes on its last step."""
        output = await self._evaluate(episode)
        episode.score, episode.is_correct = output.reward, bool(output.is_correct)
        episode.metrics |= {signal.name: signal.value for signal in output.signals}
        episode.artifacts |= output.metadata or {}
        for trajectory in episode.trajectories:
            own = output.reward if trajectory.reward is None else trajectory.reward
            trajectory.reward = finite_reward(own, f"The trajectory '{trajectory.name}'")
            for step in trajectory.steps:
                step.reward = finite_reward(step.reward, "The evaluator")
            trajectory.steps[-1].reward += trajectory.reward

    async def _evaluate(self, episode: Episode) -> EvalOutput:
        own = [trajectory.reward for trajectory in episode.trajectories if trajectory.reward is not None]
        if episode.score is not None:
            reward = episode.score
        elif self._evaluator:
            return await self._evaluator(copy.deepcopy(episode.task), episode)
        elif own:
            reward = own[-1]
        elif self._has_function:
            answer = episode.artifacts.get("answer", episode.steps[-1].model_response)
            text = answer if isinstance(answer, str) else "" if answer is None else str(answer)
            reward, extra = await self._function.score(episode.task, text)
            episode.metrics |= extra
        elif self._needs_no_reward:
            reward = 0.0
        else:
            raise ConfigError(
                "The episode has no reward. Set actor_rollout_ref.rollout.agent.evaluator or "
                "custom_reward_function.path, or return a Trajectory with a reward."
            )
        reward = finite_reward(reward, "The flow")
        return EvalOutput(reward, episode.is_correct or episode.metrics.get("acc", reward) >= FULL_REWARD)


Scorers = dict[str, Scorer]
"""By task source."""
