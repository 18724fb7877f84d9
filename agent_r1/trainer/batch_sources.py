"""Batch sources: where an iteration's episodes come from, which is the policy's rollouts or demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import Protocol

from agent_r1.chat.format import Tools
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.demonstrations import is_demonstration
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.asynchronous import staleness
from agent_r1.episodes.demonstrations import shown_episode
from agent_r1.episodes.flows import FlowFactory
from agent_r1.errors import RunError
from agent_r1.flow.env_loop import AgentEnvLoop
from agent_r1.trainer.advantages import has_signal
from agent_r1.trainer.metrics import length_metrics, rollout_metrics
from agent_r1.trainer.run import Run
from agent_r1.trainer.scheduler import AsynchronousScheduler, SynchronousScheduler
from agent_r1.trajectory import Episode, Task

FAILED_DEMONSTRATIONS = 64
"""The number of failed demonstrations in a row that stops a run."""


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]
    """Every episode that was rolled out, trained on or not."""
    trained: list[Episode]
    metrics: dict[str, float]


class BatchSource(Protocol):
    @property
    def is_sampled(self) -> bool:
        """Whether the policy samples the replies, which then need the newest weights and come with log-probs."""

    def next_batch(self, step: int) -> Batch: ...


def batch_source_of(run: Run, scheduler: SynchronousScheduler) -> BatchSource:
    if run.config.imitates:
        return Demonstrations(run, scheduler)
    if isinstance(scheduler, AsynchronousScheduler):
        return AsynchronousRollouts(run.config, scheduler)
    return Rollouts(run.config, run.order, scheduler)


@dataclass
class AsynchronousRollouts:
    config: Config
    scheduler: AsynchronousScheduler
    is_sampled = True

    def next_batch(self, step: int) -> Batch:
        episodes = self.scheduler.finished_batch(step)
        return Batch(episodes, episodes, rollout_metrics(episodes, self.config) | staleness(episodes, step - 1))


@dataclass
class Rollouts:
    """Batches of the policy's rollouts. With `filter_groups`, fresh tasks replace those whose advantages are all 0."""

    config: Config
    order: TaskOrder
    scheduler: SynchronousScheduler
    is_sampled = True

    def next_batch(self, step: int) -> Batch:
        collect, tasks = self.scheduler.sampling(step), self.order.take()
        episodes, settings = collect(tasks), self.config.algorithm.filter_groups
        if not settings.enable:
            return Batch(episodes, episodes, rollout_metrics(episodes, self.config))
        useful = self._with_signal(episodes)
        for _ in range(settings.max_num_gen_batches - 1):
            missing, had = len(tasks) - len(useful), {episode.task.id for episode in episodes}
            # A new epoch may bring a task that this batch has had.
            if missing and (fresh := [task for task in self.order.take(missing) if task.id not in had]):
                episodes += (more := collect(fresh))
                useful += self._with_signal(more)
        counts = {"rollout/groups_played": len(_groups(episodes)), "rollout/groups_trained": len(useful)}
        trained = [episode for group in useful for episode in group]
        return Batch(episodes, trained or episodes, rollout_metrics(episodes, self.config) | counts)

    def _with_signal(self, episodes: list[Episode]) -> list[list[Episode]]:
        return [group for group in _groups(episodes) if self._is_useful(group)]

    def _is_useful(self, group: list[Episode]) -> bool:
        verdicts = {episode.is_correct for episode in group if not episode.error}
        if self.config.algorithm.filter_groups.metric == "acc" and None not in verdicts:
            return len(verdicts) > 1
        return has_signal(group, self.config.algorithm)


def _groups(episodes: list[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.task.id)]


def _is_worth_imitating(episode: Episode) -> bool:
    return episode.reward > 0 if episode.outcome.stated is None else episode.outcome.stated


@dataclass
class Demonstrations:
    """Batches for SFT: the data's demonstrations, and the scripted policy's successful rollouts of other tasks."""

    run: Run
    scheduler: SynchronousScheduler
    is_sampled = False

    def next_batch(self, step: int) -> Batch:
        collect = self.scheduler.demonstrating(step)
        tasks: list[Task] = []
        scripted: list[Episode] = []
        trained: list[Episode] = []
        # A small batch may fail throughout by chance, and a resume would meet the same one again.
        while not trained:
            if len(tasks) >= FAILED_DEMONSTRATIONS:
                raise RunError(
                    f"None of the {len(tasks)} demonstrations from task {tasks[0].id} on succeeded and fits the limits "
                    "on lengths. Check data.demonstrator, data.max_prompt_length and data.max_response_length."
                )
            tasks += (batch := self.run.order.take())
            if unshown := [task for task in batch if not is_demonstration(task)]:
                scripted += collect(unshown)
            trained = self.shown(batch) + list(filter(_is_worth_imitating, scripted))
        metrics = {
            "demonstrations/kept": len(trained) / (sum(map(is_demonstration, tasks)) + len(scripted)),
            "rollout/errors": sum(bool(episode.error) for episode in scripted),
            "rollout/steps_per_episode": fmean(len(episode.policy_steps) for episode in trained),
        }
        return Batch(trained, trained, metrics | length_metrics(trained))

    def shown(self, tasks: Sequence[Task]) -> list[Episode]:
        given = (task for task in tasks if is_demonstration(task))
        return [
            each
            for task in given
            if (each := shown_episode(task, self.run.chat, self.run.config.data, self._tools[task.source]))
        ]

    @cached_property
    def _tools(self) -> dict[str, Tools | None]:
        """By task source, the tool schemas of its flow, for demonstrations that list no tools."""
        flows = {
            name: FlowFactory(own.actor_rollout_ref.rollout.agent).build(Task("", []))
            for name, own in by_source(self.run.config).items()
        }
        return {
            name: flow.make_env().tool_schemas if isinstance(flow, AgentEnvLoop) else None
            for name, flow in flows.items()
        }
