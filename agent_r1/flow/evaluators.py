"""Evaluators: from a task and its finished episode to a reward."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError
from agent_r1.flow.copies import copy_task
from agent_r1.flow.reward import finite_reward
from agent_r1.flow.workflow import as_evaluator
from agent_r1.processes.concurrency import call, name_of, then
from agent_r1.processes.workers.calls import WORKERS
from agent_r1.processes.workers.wire import is_picklable
from agent_r1.processes.workers.worker import built_once
from agent_r1.registry import Registry
from agent_r1.trajectory import Episode, Task


@dataclass(frozen=True)
class Signal:
    """A number that is averaged into the metric `episode/<name>`."""

    name: str
    value: float

    def __post_init__(self) -> None:
        if self.name in ("reward", "score", "acc"):
            raise ValueError(f"The run reports '{self.name}' itself. Give the signal another name.")


@dataclass(frozen=True)
class EvalOutput:
    """An evaluator's verdict on an episode."""

    reward: float
    is_correct: bool | None = None
    """Whether the episode is correct. By default, on a scale from 0 to 1, whether the reward is 1."""
    signals: Sequence[Signal] = ()
    metadata: dict[str, Any] | None = None
    """Entries to add to the episode's artifacts."""


Evaluator = Callable[[Episode], Awaitable[EvalOutput]]
EVALUATORS: Registry[Any] = Registry("evaluator", "agent_r1.evaluators")
_JUDGES_OF_WORKER: dict[str, Callable[..., Any]] = {}


def evaluator(function: Callable[..., Any] | None = None, /, *, register: str | None = None) -> Any:
    """Mark `function(task, episode)` as an evaluator.

    It returns an EvalOutput, a bool, a number or (reward, is_correct).
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if register:
            EVALUATORS.add(register, function)
        return function

    return decorate if function is None else decorate(function)


def load_evaluator(config: Config) -> Evaluator | None:
    name = config.actor_rollout_ref.rollout.agent.evaluator
    if name is None:
        return None
    found = EVALUATORS.resolve(name)
    try:
        function = as_evaluator(found, config) if hasattr(found, "compute_reward") else found
        inspect.signature(function).bind("task", "episode")
    except TypeError as error:
        raise ConfigError(
            f"The evaluator '{name}' must be a function of (task, episode), or a class that takes the config and has "
            f"compute_reward(workflow_task, workflow_output): {error}."
        ) from error

    @cache
    def is_sent(checks_state: bool) -> bool:
        """Whether the evaluator itself is sent to the workers. Otherwise each builds a judge of its own."""
        return function is found or (checks_state and is_picklable(function))

    async def evaluate(episode: Episode) -> EvalOutput:
        if workers := WORKERS.get():
            code, judges_config = (function, None) if is_sent(workers.shared is not None) else (found, config)
            work = partial(_evaluate_in_worker, name, code, judges_config, episode.task, episode)
            output, changed = await workers.run(f"the evaluator {name}", work, code=[code])
        else:
            changed = replace(episode, task=copy_task(episode.task))
            output = _as_output(await call(function, changed.task, changed))
        # An evaluator may give steps and trajectories their rewards.
        vars(episode).update(vars(changed), task=episode.task)
        return output

    return evaluate


def _evaluate_in_worker(name: str, found: Any, judges_config: Config | None, task: Task, episode: Episode) -> Any:
    if judges_config and name not in _JUDGES_OF_WORKER:
        _JUDGES_OF_WORKER[name] = built_once(name_of(found), as_evaluator(found, judges_config))
    return then(_JUDGES_OF_WORKER.get(name, found)(task, episode), lambda result: (_as_output(result), episode))


def _as_output(result: Any) -> EvalOutput:
    if isinstance(result, tuple) and len(result) == 2:
        result = EvalOutput(*result)
    if isinstance(result, bool | np.bool_):
        result = EvalOutput(float(result), bool(result))
    output = result if isinstance(result, EvalOutput) else EvalOutput(result)
    reward = finite_reward(output.reward, "The evaluator")
    if output.is_correct is not None and output.is_correct not in (0, 1):
        raise TypeError(f"The evaluator's is_correct must be true or false, not {output.is_correct!r:.60}.")
    signals = [Signal(each.name, finite_reward(each.value, f"The signal {each.name}")) for each in output.signals]
    correct = None if output.is_correct is None else bool(output.is_correct)
    return EvalOutput(reward, correct, signals, output.metadata)
