"""Running a reward function, and checking what it gives."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from agent_r1.config.schema import RewardFunctionConfig
from agent_r1.errors import ConfigError
from agent_r1.flow.copies import copy_data, copy_settings
from agent_r1.processes.workers.calls import call_isolated
from agent_r1.registry import load_object
from agent_r1.trajectory import Task


class RewardFunction:
    def __init__(self, function: Callable[..., Any] | None, kwargs: Mapping[str, Any] | None = None) -> None:
        self._function = function
        self._kwargs = copy_settings(dict(kwargs or {}))

    @classmethod
    def from_config(cls, config: RewardFunctionConfig) -> "RewardFunction":
        if config.path is None:
            return cls(None)
        function = load_object(f"{config.path}:{config.name}")
        own = config.reward_kwargs
        try:
            inspect.signature(function).bind(data_source="", solution_str="", ground_truth="", extra_info={}, **own)
        except TypeError as error:
            more = f" and custom_reward_function.reward_kwargs ({', '.join(own)})" if own else ""
            raise ConfigError(
                f"{config.name} in {config.path} must take (data_source, solution_str, ground_truth, extra_info)"
                f"{more}: {error}."
            ) from None
        return cls(function, own)

    async def score(self, task: Task, reply: str) -> tuple[float, dict[str, float]]:
        """The reward, and the metrics that came with it."""
        if self._function is None:
            raise ConfigError("A step has no reward, and there is no reward function. Set custom_reward_function.path.")
        info = task.get("extra_info")
        of_task = copy_data({"ground_truth": task.ground_truth, "extra_info": info if isinstance(info, dict) else {}})
        arguments = copy_settings(self._kwargs) | of_task
        result = await call_isolated(self._function, data_source=task.data_source, solution_str=reply, **arguments)
        if not isinstance(result, Mapping):
            return finite_reward(result, "The reward function"), {}
        if "score" not in result:
            raise ValueError(f"The reward function returned a dict without 'score' (it has: {', '.join(result)}).")
        return finite_reward(result["score"], "The reward function"), numbers_in(result)


def finite_reward(value: Any, source: str) -> float:
    if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
        raise ValueError(f"{source} gave the reward {value!r:.60}, but a reward must be a finite number.")
    return float(value)


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    """The entries that can be averaged as metrics."""
    return {k: float(v) for k, v in info.items() if isinstance(v, Real | np.bool_) and math.isfinite(v)}
