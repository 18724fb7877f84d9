"""AgentJet-style workflows and judges: the class-based forms of `@rollout` flows and evaluators."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, install_advice
from agent_r1.flow.env_loop import close_env, place_env
from agent_r1.flow.environment import ENVS, Action, AgentEnv, Observation
from agent_r1.flow.functions import DEFAULT_ROLE, AgentConfig, Rollout
from agent_r1.flow.reward import finite_reward
from agent_r1.processes.concurrency import call, name_of
from agent_r1.trajectory import Episode, Message, Task

if TYPE_CHECKING:
    from openai import AsyncOpenAI


@dataclass(frozen=True)
class TaskFields:
    task_id: str
    main_query: str
    init_messages: list[Message]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, task: Task, messages: list[Message]) -> "TaskFields":
        return cls(task.id, Task(task.id, messages).instruction, messages, task.metadata)


class GymEnv:
    """The environment that a task's `env_kwargs` name, already reset."""

    def __init__(self, env: AgentEnv) -> None:
        self._env = env
        self._total_reward = 0.0
        self._done = False
        self._info: dict[str, Any] = {}

    async def step(self, reply: str) -> tuple[list[Message], float, bool, dict[str, Any]]:
        """Apply a reply, and return the whole next prompt, the reward, done, and the environment's info."""
        observation, reward, done, info = await call(self._env.step, Action(reply, []))
        reward = finite_reward(reward, "The environment")
        self._info |= info
        self._total_reward, self._done = self._total_reward + reward, done
        return [] if observation is None else _messages(observation), reward, done, info

    async def _score(self, episode: Episode) -> None:
        late_reward = 0.0 if self._done else await self._env._reward_if_cut_short()
        episode.score, episode.outcome.answered = self._total_reward + (late_reward or 0.0), late_reward is not None


@dataclass(frozen=True)
class WorkflowTask:
    """What a workflow and its judge are given. `task` has `task_id`, `main_query`, `init_messages` and `metadata`."""

    task: TaskFields
    episode_uuid: str
    gym_env: GymEnv | None = None


@dataclass(frozen=True)
class WorkflowOutput:
    """What a workflow returns."""

    reward: float | None = None
    """The episode's reward. None leaves it to the judge."""
    is_success: bool | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """Data to pass to the judge."""
    log_metrics: dict[str, float] = field(default_factory=dict)


class Tuner:
    """A workflow's source of model clients. All calls under one `agent_name` form one trajectory."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._urls = {DEFAULT_ROLE: config.base_url}

    def as_oai_baseurl_apikey(self, agent_name: str = DEFAULT_ROLE) -> tuple[str, str]:
        """The base URL and API key of the model, for any OpenAI-compatible client."""
        if agent_name not in self._urls:
            self._urls[agent_name] = self._config.url_for(agent_name)
        return self._urls[agent_name], self._config.api_key

    def as_raw_openai_sdk_client(self, agent_name: str = DEFAULT_ROLE) -> "AsyncOpenAI":
        """An async client of OpenAI's SDK."""
        return self._config.async_client().with_options(base_url=self.as_oai_baseurl_apikey(agent_name)[0])

    def as_agentscope_model(self, agent_name: str = DEFAULT_ROLE) -> Any:
        """A chat model for AgentScope 2."""
        try:
            from agentscope.credential import OpenAICredential
            from agentscope.model import OpenAIChatModel
        except ImportError as error:
            raise ConfigError(f"This needs AgentScope 2. {install_advice('agentscope')}") from error
        url, key = self.as_oai_baseurl_apikey(agent_name)
        credential = OpenAICredential(api_key=key, base_url=url)
        # The SDK underneath already retries what can be retried.
        options = self._config._client_options()
        return OpenAIChatModel(credential, self._config.model, max_retries=0, client_kwargs=options)


class Workflow(ABC):
    """A flow with AgentJet's interface. Each episode builds one with `agent.flow_args`."""

    trainable_targets: Sequence[str] | None = None
    """The agent names that are trained; None trains all."""

    @abstractmethod
    async def execute(self, workflow_task: WorkflowTask, tuner: Tuner) -> WorkflowOutput:
        """Run the task, reaching the model through `tuner`."""


def as_rollout(workflow: Workflow, has_judge: bool) -> Rollout:
    async def run(task: Task, config: AgentConfig) -> Episode:
        arguments = dict(task.metadata.get("env_kwargs") or {})
        kind = ENVS.resolve(arguments.pop("env_type")) if "env_type" in arguments else None
        env = place_env(kind, partial(kind, **arguments)) if kind else None
        messages, gym_env = task.messages, None
        try:
            if env is not None:
                env.rng, gym_env = config.rng, GymEnv(env)
                row = {**task.metadata, "raw_prompt": task.messages, "is_validation": config.is_validation}
                messages = _messages(await call(env.reset, **row))
            workflow_task = WorkflowTask(TaskFields.of(task, messages), config.session_uid, gym_env)
            output = await call(workflow.execute, workflow_task, Tuner(config))
            if not isinstance(output, WorkflowOutput):
                raise TypeError(f"execute() must return a WorkflowOutput, not {output!r:.80}.")
            episode = _episode(output, gym_env._info if gym_env else {})
            if gym_env and output.reward is None and not has_judge:
                await gym_env._score(episode)
            return episode
        finally:
            if env is not None:
                await close_env(env)

    return Rollout(run, trained=workflow.trainable_targets)


def _episode(output: WorkflowOutput, env_info: dict[str, Any]) -> Episode:
    episode = Episode(artifacts=dict(output.metadata), metrics=env_info | output.log_metrics, score=output.reward)
    episode.termination = env_info.get("termination", episode.termination)
    episode.is_correct = None if output.is_success is None else bool(output.is_success)
    return episode


def _messages(observation: Observation) -> list[Message]:
    if observation.token_ids is not None:
        raise TypeError("A workflow's environment must give text or messages, not token ids.")
    return observation.messages or [{"role": "user", "content": observation.text}]


def as_evaluator(judge: Any, config: Config) -> Callable[[Task, Episode], Any]:
    judge = judge(config) if callable(judge) else judge
    inspect.signature(judge.compute_reward).bind("workflow_task", "workflow_output")

    def evaluate(task: Task, episode: Episode) -> Any:
        workflow_task = WorkflowTask(TaskFields.of(task, task.messages), episode.id)
        return judge.compute_reward(workflow_task, WorkflowOutput(metadata=episode.artifacts))

    evaluate.__qualname__ = name_of(judge.compute_reward)
    return evaluate


class Judge(ABC):
    """An evaluator as a class. One instance serves all episodes. A blocking `compute_reward` runs in threads."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def compute_reward(self, workflow_task: WorkflowTask, workflow_output: WorkflowOutput) -> tuple[float, bool]:
        """The reward, and whether the episode succeeded."""
