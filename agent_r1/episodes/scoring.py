"""Giving a finished episode its rewards."""

from agent_r1.config.schema import Config
from agent_r1.episodes.mistakes import is_outage
from agent_r1.episodes.outcomes import record_outcome
from agent_r1.errors import ConfigError
from agent_r1.flow.evaluators import EvalOutput, load_evaluator
from agent_r1.flow.group_reward import GroupReward
from agent_r1.flow.reward import RewardFunction, finite_reward
from agent_r1.trajectory import Episode


class Scorer:
    """The reward function, the evaluator and the group reward of one task source."""

    def __init__(self, config: Config) -> None:
        self._evaluator = load_evaluator(config)
        self._function = RewardFunction.from_config(config.custom_reward_function)
        self._has_function = config.custom_reward_function.path is not None
        self._needs_no_reward = config.runs_without_reward
        of_groups = config.actor_rollout_ref.rollout.agent.group_reward
        self.group_reward = GroupReward(of_groups) if of_groups and not config.imitates else None

    async def score(self, episode: Episode) -> None:
        """Give the episode its rewards: step by step if its flow works so and no evaluator is set, or as a whole."""
        unscored, steps = episode.outcome.unscored_steps, episode.steps
        if unscored is None or self._evaluator:
            return await self._score_as_a_whole(episode)
        for place in [] if self._needs_no_reward else unscored:
            steps[place].reward = await self._score_reply(episode, steps[place].model_response)
        return record_outcome(episode, has_reward=not (self._needs_no_reward and unscored))

    async def _score_as_a_whole(self, episode: Episode) -> None:
        """Score the whole episode. Each trajectory's last step gets its own reward, or else the episode's."""
        said_by_flow = episode.is_correct
        evaluated = await self._evaluate(episode)
        output = evaluated or EvalOutput(0.0)
        episode.score = output.reward
        if (verdict := said_by_flow if output.is_correct is None else output.is_correct) is not None:
            episode.outcome.claims = {"acc": float(verdict)}
        episode.metrics |= {signal.name: signal.value for signal in output.signals}
        episode.artifacts |= output.metadata or {}
        for trajectory in episode.trajectories:
            own = output.reward if trajectory.reward is None else trajectory.reward
            trajectory.reward = finite_reward(own, f"The trajectory '{trajectory.name}'")
            for step in trajectory.steps:
                step.reward = finite_reward(step.reward, "The evaluator")
            trajectory.steps[-1].reward += trajectory.reward
        record_outcome(episode, has_reward=evaluated is not None)

    async def score_empty_answer(self, episode: Episode) -> None:
        """Ask the reward function what an episode without an answer is worth."""
        if self._evaluator or not self._has_function:
            return
        try:
            episode.outcome.empty_answer_reward, _ = await self._function.score(episode.task, "")
        except Exception as error:
            # A function need not take an empty reply. The answers that it has scored then decide alone.
            if is_outage(error):
                raise

    async def _evaluate(self, episode: Episode) -> EvalOutput | None:
        """The episode's evaluation by the flow, the evaluator or the reward function, or None if the run needs none."""
        own = [each.reward for each in (*episode.trajectories, *episode.policy_trajectories) if each.reward is not None]
        if episode.score is None and self._evaluator:
            episode.outcome.answered = True
            output = await self._evaluator(episode)
            episode.outcome.claims = {signal.name: signal.value for signal in output.signals}
            return output
        if episode.score is not None or own:
            return EvalOutput(finite_reward(own[-1] if episode.score is None else episode.score, "The flow"))
        if self._has_function:
            answer = episode.artifacts.get("answer", episode.last_reply)
            text = answer if isinstance(answer, str) else "" if answer is None else str(answer)
            return EvalOutput(await self._score_reply(episode, text))
        if self._needs_no_reward:
            return None
        raise ConfigError(
            "The episode has no reward. Set actor_rollout_ref.rollout.agent.evaluator or "
            "custom_reward_function.path, or return a Trajectory with a reward."
        )

    async def _score_reply(self, episode: Episode, reply: str) -> float:
        reward, extra = await self._function.score(episode.task, reply)
        episode.metrics |= extra
        episode.outcome.claims = extra
        return reward


Scorers = dict[str, Scorer]
"""The scorer of each task source, by its name."""
