"""Trying a run's flow and reward on replies whose worth is known, before any model loads."""

import asyncio
from statistics import mean

from agent_r1.backends.protocols.sampler import Sample, SamplingParams
from agent_r1.chat.format import ChatFormat
from agent_r1.data.demonstrations import is_demonstration
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import RunError
from agent_r1.model_input import ModelInput
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.inputs import Inputs
from agent_r1.trajectory import Episode, Task

TASKS = 4


class _FixedReply:
    """A sampler that always gives the reply last set with `say`."""

    cache_tokens = 2**40

    def say(self, chat: ChatFormat, reply: str) -> None:
        self._ids = [*chat.encode(reply), min(chat.eos_ids)]

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        ids = self._ids[: params.max_tokens]
        return Sample(ids, [0.0] * len(ids), "stop" if ids == self._ids else "length")


def check_reward(inputs: Inputs, chat: ChatFormat, scorers: Scorers, terminal: Terminal) -> None:
    """Check the reward on an empty reply, which must earn nothing, and on the ground truth as the reply.

    Both go through the flow, since an environment or an evaluator may be what gives the reward.
    """
    config = inputs.loadable
    if config.runs_without_reward or not (tasks := [task for task in inputs.split.train if not is_demonstration(task)]):
        return
    tasks = TaskOrder(tasks, TASKS, config.trainer.seed, config.data.shuffle).take()
    config.actor_rollout_ref.rollout.n = 1

    async def run_episodes(replies: list[tuple[Task, str]]) -> list[Episode]:
        runner, episodes = EpisodeRunner(config, chat, sampler := _FixedReply(), scorers=scorers), []
        for task, reply in replies:
            sampler.say(chat, reply)
            episodes += await runner.run([task])
        return episodes

    labels = [(task, str(task.ground_truth)) for task in tasks if isinstance(task.ground_truth, str | int | float)]
    episodes = asyncio.run(run_episodes([*((task, "") for task in tasks), *labels]))
    silent, knowing = episodes[: len(tasks)], episodes[len(tasks) :]
    _require_success(silent, "with an empty reply, which a model may give", terminal)
    if paid := next((episode for episode in silent if episode.reward > 0 or episode.is_correct), None):
        raise RunError(
            f"An empty reply earns {paid.reward:g}{' and counts as correct' if paid.is_correct else ''} on task "
            f"{paid.task.id}, so the model could learn to say nothing. Give 0 or less for a reply without an answer."
        )
    _require_success(knowing, "with the ground truth as the reply", terminal)
    bare = f", and the bare ground truth {_mean_reward(knowing):.3g}" if knowing else ""
    terminal.say(f"Reward: an empty reply earns {_mean_reward(silent):.3g}{bare}")


def _require_success(episodes: list[Episode], circumstance: str, terminal: Terminal) -> None:
    if failed := [episode for episode in episodes if episode.error]:
        terminal.say(failed[0].traceback or "", "dim")
        raise RunError(
            f"{len(failed)} of {len(episodes)} episodes failed {circumstance}. On task {failed[0].task.id}: "
            f"{failed[0].error}\nFix the code or setting that this names; its traceback is above."
        )


def _mean_reward(episodes: list[Episode]) -> float:
    return mean(episode.reward for episode in episodes)
