"""The flow that runs an environment."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from agent_r1.content import Read, text_of, with_images, with_marks
from agent_r1.errors import ConfigError
from agent_r1.flow import service_env, tool_env  # noqa: F401  (registers the environments "env_service" and "tool")
from agent_r1.flow.base import AgentFlowBase, AgentFlowOutput, AgentFlowStep, Prompt, PromptTooLongError, register_flow
from agent_r1.flow.copies import CURRENT_TASK
from agent_r1.flow.environment import ENVS, Action, AgentEnv, Observation
from agent_r1.flow.isolated import EnvInWorker
from agent_r1.images import ImageError, read_image
from agent_r1.processes.concurrency import being_cancelled, call
from agent_r1.processes.workers.calls import WORKERS
from agent_r1.processes.workers.members import holds_part_of
from agent_r1.trajectory import CUT_SHORT, Task, Termination

CLOSE_SECONDS = 30
SET_BY_THE_RUN = {*AgentFlowBase.__annotations__, "_env_class", "_env_args"}


@register_flow("agent_env_loop")
class AgentEnvLoop(AgentFlowBase):
    """A flow that resets an environment, then samples and steps until it is done.

    A row's `env_kwargs` override the environment's arguments.
    """

    def __init__(
        self, env_type: str | type[AgentEnv] | None = None, max_steps: int | None = None, **env_args: Any
    ) -> None:
        self._env_class = ENVS.resolve(env_type) if isinstance(env_type, str) else env_type
        self._max_steps = max_steps
        self._env_args = env_args

    def make_env(self, **row: Any) -> AgentEnv:
        """Builds an episode's environment. Override it to hand over something that episodes share."""
        env_class, args = self._class_and_arguments(row)
        return env_class(**args)

    def _class_and_arguments(self, row: dict[str, Any]) -> tuple[type[AgentEnv], dict[str, Any]]:
        args = {**self._env_args, **(row.get("env_kwargs") or {})}
        env_class = ENVS.resolve(name) if (name := args.pop("env_type", None)) else self._env_class
        if env_class is None:
            raise ConfigError(
                "agent_env_loop has no environment. Set actor_rollout_ref.rollout.agent.flow_args.env_type, "
                "or env_type in each row's env_kwargs."
            )
        return env_class, args

    def _placed_env(self, row: dict[str, Any]) -> AgentEnv:
        if getattr(self.make_env, "__func__", None) is AgentEnvLoop.make_env:
            env_class, args = self._class_and_arguments(row)
            return place_env(env_class, partial(env_class, **args))
        # A subclass's own make_env runs here, and a worker gets a copy of what it made.
        env, workers = self.make_env(**row), WORKERS.get()
        own = {name: value for name, value in vars(self).items() if name not in SET_BY_THE_RUN}
        if workers and workers.shared and holds_part_of(own, env):
            return env
        return place_env(type(env), lambda: env)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        env = self._placed_env(row)
        env.rng, env.write_call = self.rng, self._model.write_call
        output = AgentFlowOutput([])
        try:
            output.termination = await self._run_steps(env, await call(env.reset, **row), sampling_params, output)
        finally:
            await close_env(env)
        return output

    async def _run_steps(
        self, env: AgentEnv, observation: Observation, sampling_params: dict[str, Any], output: AgentFlowOutput
    ) -> Termination:
        ending, read = Termination.MAX_STEPS, partial(read_image, may_fetch=self.config.data.fetch_images)
        for _ in range(self._max_steps or self.config.actor_rollout_ref.rollout.agent.max_steps):
            prompt, anchor = _read(observation, read)
            try:
                step = await self.generate(prompt, sampling_params, env.tool_schemas)
            except PromptTooLongError:
                if not output.steps:
                    raise
                ending = Termination.PROMPT_TOO_LONG
                break
            step.extra_fields["anchor_obs"] = anchor
            action = Action(step.text, list(step.response_ids), step.truncated)
            observation, step.reward_score, done, info = await call(env.step, action)
            step.extra_fields["tool_results"] = info.get("tool_results")
            output.steps.append(step)
            output.metrics.update(info)
            if done:
                ending = Termination(info.get("termination", Termination.ENV_DONE))
                if ending not in CUT_SHORT or step.reward_score != 0:
                    _keep_final(output.steps[-1], observation, read)
                    return ending
                break
        _keep_final(output.steps[-1], observation, read)
        late_reward = await env._reward_if_cut_short()
        output.answered = late_reward is not None
        if late_reward:
            output.steps[-1].reward_score = (output.steps[-1].reward_score or 0.0) + late_reward
        return ending


def place_env(kind: type[AgentEnv], build: Callable[[], AgentEnv]) -> AgentEnv:
    """Build the environment, in a worker process if the run has any. A plain ToolEnv sends only its tools there."""
    workers = WORKERS.get()
    if workers is None or kind is tool_env.ToolEnv or getattr(kind, "stays_in_trainer", False):
        return build()
    if issubclass(kind, tool_env.ToolEnv):
        build = partial(_with_task, build, CURRENT_TASK.get())
    return EnvInWorker(workers, kind, build)


def _with_task(build: Callable[[], Any], task: Task | None) -> AgentEnv:
    env = build()
    env._episode_task = task
    return env


async def close_env(env: AgentEnv) -> None:
    # After a time-out a step may still be stuck, and hold what close() waits for.
    try:
        await asyncio.wait_for(call(env.close), CLOSE_SECONDS)
    except TimeoutError:
        if not being_cancelled():
            raise TimeoutError(f"The environment did not close within {CLOSE_SECONDS} s.") from None


def _keep_final(step: AgentFlowStep, observation: Any, read: Read) -> None:
    """Keep the observation after the last step. An environment that is done need not give one."""
    if isinstance(observation, Observation) and observation.token_ids is None and observation.messages != []:
        last = observation.messages[-1] if observation.messages else {"content": observation.text}
        step.extra_fields["final_observation"] = text_of(last.get("content") or "")
        with suppress(ImageError, KeyError):
            step.extra_fields["next_anchor"] = _read(observation, read)[1]


def _read(observation: Observation, read: Read) -> tuple[Prompt, str]:
    """The observation's prompt and anchor."""
    if not isinstance(observation, Observation):
        raise TypeError(f"An environment must give an Observation until it is done, but gave {observation!r:.80}.")
    if observation.messages == []:
        raise ValueError("The environment gave no messages. If it shows the task's prompt, give the task one.")
    messages = observation.messages
    if len(observation.images):
        messages = with_images(messages or [{"role": "user", "content": observation.text}], observation.images, read)
    prompt: Prompt = messages or observation.token_ids or observation.text or ""
    state = with_marks(messages[-1]["content"], {}, read) if messages else prompt
    return prompt, str(state) if observation.anchor is None else observation.anchor
