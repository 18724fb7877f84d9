"""A reward that sees all the rollouts of a task at once, such as a judge that ranks them."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace

from agent_r1.errors import ConfigError
from agent_r1.flow.copies import copy_task
from agent_r1.flow.reward import finite_reward
from agent_r1.processes.workers.calls import call_isolated
from agent_r1.registry import load_object
from agent_r1.trajectory import Episode


class GroupReward:
    def __init__(self, reference: str) -> None:
        self._function = load_object(reference)
        try:
            inspect.signature(self._function).bind("task", "episodes")
        except TypeError as error:
            raise ConfigError(f"agent.group_reward: {reference} must take (task, episodes): {error}.") from None

    async def add_to(self, episodes: list[Episode]) -> None:
        task = copy_task(episodes[0].task)
        # A tuple, since sorting it in place would give each reward to another episode.
        given = await call_isolated(self._function, task, tuple(replace(each, task=task) for each in episodes))
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set)
        rewards = [finite_reward(each, "The group reward") for each in given] if is_list else []
        if len(rewards) != len(episodes):
            raise ValueError(
                f"The group reward gave {given!r:.80}, but must give a list of {len(episodes)} numbers: one for each "
                "episode, in their order."
            )
        for episode, reward in zip(episodes, rewards, strict=True):
            episode.score, episode.metrics["group_reward"] = episode.reward + reward, reward
            for trajectory in episode.trajectories:
                trajectory.steps[-1].reward += reward
                trajectory.reward = None if trajectory.reward is None else trajectory.reward + reward
