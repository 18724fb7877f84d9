"""The one internal form of a flow, and the adapters that bring users' flows into it.

`AgentEnv` reaches it through `AgentEnvLoop`, which is an `AgentFlowBase`, and `Workflow` through a `@rollout` function.
"""

import random
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agent_r1.config.schema import Config
from agent_r1.episodes.clients import GatewayClients
from agent_r1.episodes.endpoint_recorder import EndpointRecorder
from agent_r1.episodes.recorder import Recorder, ScriptedRecorder
from agent_r1.flow.base import AgentFlowBase, AgentFlowOutput
from agent_r1.flow.copies import copy_data
from agent_r1.flow.functions import Rollout
from agent_r1.flow.reward import finite_reward, numbers_in
from agent_r1.gateway.responders import OtherModel, OwnModel
from agent_r1.trajectory import CUT_SHORT, Episode, Step, Termination, Trajectory


@dataclass(frozen=True, kw_only=True)
class Policy:
    """One episode's handle on the model, for direct calls and for those that come through the gateway."""

    recorder: Recorder | EndpointRecorder
    responder: OwnModel | OtherModel
    gateway: GatewayClients
    config: Config
    tokenizer: Any
    seed: str
    is_validation: bool


class Flow(Protocol):
    @property
    def idle_seconds(self) -> float:
        """How long the sampler may sit idle before an episode stops waiting for room in its cache."""

    async def run(self, episode: Episode, policy: Policy) -> None:
        """Roll out the episode's task. The episode is filled in place, so it keeps its steps if the flow raises."""


def adapt(flow: AgentFlowBase | Rollout) -> Flow:
    return ClassFlow(flow) if isinstance(flow, AgentFlowBase) else FunctionFlow(flow)


@dataclass(frozen=True)
class FunctionFlow:
    flow: Rollout
    # Short, since existing agents often hold a lock or a semaphore while they call.
    idle_seconds = 0.1

    async def run(self, episode: Episode, policy: Policy) -> None:
        settings = {"is_validation": policy.is_validation, "sampling_params": policy.recorder.sampling_params}
        await policy.gateway.run(self.flow, episode, policy.responder, policy.seed, **settings)
        _refuse_failed(episode.termination)


@dataclass(frozen=True)
class ClassFlow:
    flow: AgentFlowBase
    # Longer than an environment's step.
    idle_seconds = 5.0

    async def run(self, episode: Episode, policy: Policy) -> None:
        flow, task, recorder = self.flow, episode.task, policy.recorder
        flow.config, flow.tokenizer, flow._model = policy.config, policy.tokenizer, recorder
        flow.rng = random.Random(f"{policy.seed}/flow")
        row = copy_data({**task.metadata, "raw_prompt": task.messages, "is_validation": policy.is_validation})
        row |= {"is_demonstration": True} if isinstance(recorder, ScriptedRecorder) else {}
        try:
            output = await flow.run(recorder.sampling_params, **row)
        except Exception:
            episode.trajectories = [Trajectory(steps=_rewarded_so_far(recorder))]
            raise
        _refuse_failed(getattr(output, "termination", None))
        if not isinstance(output, AgentFlowOutput) or not output.steps:
            raise TypeError(f"run() must return an AgentFlowOutput with at least one step, not {output!r:.80}.")
        _fill(episode, output, recorder)


def _fill(episode: Episode, output: AgentFlowOutput, recorder: Recorder | EndpointRecorder) -> None:
    steps = [recorder.verified(step) for step in output.steps]
    episode.trajectories, episode.metrics = [Trajectory(steps=steps)], numbers_in(output.metrics)
    for step, given in zip(steps, output.steps, strict=True):
        episode.metrics |= numbers_in(given.extra_fields.get("reward_extra_info") or {})
        if isinstance(results := given.extra_fields.get("tool_results"), list):
            step.results = list(map(str, results))
        step.final_observation, step.next_anchor = map(given.extra_fields.get, ("final_observation", "next_anchor"))
        if given.reward_score is not None:
            step.reward = finite_reward(given.reward_score, "The flow or environment")
    if recorder.unused_calls:
        episode.metrics["unused_calls"] = recorder.unused_calls
    episode.termination = Termination(output.termination or ("response_too_long" if steps[-1].truncated else "stop"))
    episode.outcome.answered = _has_answer(output)
    episode.outcome.unscored_steps = [at for at, given in enumerate(output.steps) if given.reward_score is None]


def _has_answer(output: AgentFlowOutput) -> bool:
    last = output.steps[-1].reward_score
    if last is None or output.answered is None:
        return last != 0 or output.termination not in CUT_SHORT
    return output.answered


def _rewarded_so_far(recorder: Recorder | EndpointRecorder) -> list[Step]:
    return [
        replace(recorder.verified(step), reward=finite_reward(step.reward_score or 0.0, "The flow or environment"))
        for step in recorder.steps_so_far()
    ]


def _refuse_failed(termination: Termination | None) -> None:
    if termination in (Termination.ERROR, Termination.TIMEOUT):
        failure = TimeoutError if termination == Termination.TIMEOUT else RuntimeError
        raise failure(f"The flow or its environment gave the ending '{termination}'.")
