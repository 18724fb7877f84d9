"""An environment that lives in an HTTP service."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from agent_r1.flow.environment import Action, AgentEnv, Observation, Transition, register_env
from agent_r1.services.environment import EnvironmentService, TaskId
from agent_r1.services.http import ServiceClient, ServiceError
from agent_r1.trajectory import Message


@register_env("env_service")
class ServiceEnv(AgentEnv):
    """An environment behind an HTTP service.

    The prompt is the whole conversation so far. The only reward is the service's evaluation, on the last step.
    """

    stays_in_trainer = True

    def __init__(self, url: str, service_env_type: str, task_id: TaskId, timeout: float = 60.0) -> None:
        self._service = EnvironmentService(ServiceClient(url, timeout), service_env_type)
        self._task_id = task_id
        self._instance_id = ""
        self._history: list[Message] = []
        self._failed = False

    async def reset(self, **row: Any) -> Observation:
        await self.close()
        # Named here, so that an instance can be released even if the reply to /create is lost.
        self._instance_id = uuid4().hex
        with self._noting_failure():
            created = await self._service.create(self._task_id, self._instance_id)
            self._instance_id = str((created.info or {}).get("instance_id") or self._instance_id)
            self._history = created.messages
            return self._observation(created.messages, "create")

    async def step(self, action: Action) -> Transition:
        reply = {"role": "assistant", "content": action.text}
        with self._noting_failure():
            result = await self._service.step(self._task_id, self._instance_id, reply)
            self._history = [*self._history, reply, *result.messages]
            info: dict[str, Any] = {k: v for k, v in (result.info or {}).items() if isinstance(v, int | float)}
            if not result.is_terminated:
                return self._observation(result.messages, "step"), 0.0, False, info
        return Observation(messages=list(self._history)), await self._evaluate(), True, info

    async def _evaluate(self) -> float:
        with self._noting_failure():
            return await self._service.evaluate(self._task_id, self._instance_id)

    _reward_if_cut_short = _evaluate

    async def close(self) -> None:
        instance_id, self._instance_id = self._instance_id, ""
        if not instance_id:
            return
        try:
            await self._service.release(self._task_id, instance_id)
        except ServiceError:
            # The first failure is the cause to report.
            if not self._failed:
                raise

    def _observation(self, news: list[Message], route: str) -> Observation:
        if not news:
            raise ServiceError(f"{self._service.client.url}/{route} gave no `state`, though the episode goes on.")
        return Observation(messages=list(self._history))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._failed = True
            raise
