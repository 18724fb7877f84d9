"""Running flows that reach the model through the gateway."""

import asyncio
import inspect
import random
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError
from agent_r1.flow.copies import copy_task
from agent_r1.flow.functions import AgentConfig, Rollout
from agent_r1.gateway import pairing
from agent_r1.gateway.responders import OtherModel, OwnModel
from agent_r1.gateway.routing import OWN_URL
from agent_r1.gateway.server import Gateway
from agent_r1.processes.concurrency import call, call_aside
from agent_r1.services.endpoint import Endpoint
from agent_r1.trajectory import Episode, Task


class GatewayClients:
    """Runs one batch's `@rollout` flows against a gateway, which starts on first use and stops with `stack`."""

    def __init__(self, config: Config, stack: AsyncExitStack, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._reported: set[str | None] = set()
        self._model = config.actor_rollout_ref.model.path
        self._roles = config.actor_rollout_ref.rollout.agent.roles
        self._stack = stack
        self._gateway = Gateway(config.data.fetch_images)
        self._starting = asyncio.Lock()
        self._others = {name: OtherModel(endpoint) for name, endpoint in role_endpoints(config).items()}
        for other in self._others.values():
            stack.push_async_callback(other.endpoint.close)

    async def run(
        self, flow: Rollout, episode: Episode, policy: OwnModel | OtherModel, seed: str, **settings: Any
    ) -> None:
        async with self._starting:
            if not self._gateway.url:
                await self._stack.enter_async_context(self._gateway.serving())
                _turn_off_dspy_cache(self._notify)
        with self._gateway.session(self._model, lambda role: self._others.get(role, policy)) as session:
            config = AgentConfig(
                base_url=session.url_for(flow.name),
                model=self._model,
                session_uid=episode.id,
                rng=random.Random(f"{seed}/flow"),
                url_for=session.url_for,
                **settings,
            )
            try:
                result = await _run(flow.function, copy_task(episode.task), config)
            except Exception as error:
                if session.failure is None:
                    if any(call.delivered for lane in session.lanes for call in lane.calls):
                        pairing.fill(episode, None, session)
                        self._mask_untrained(episode, flow)
                    # Not by the error's type: each framework raises its own for a refusal.
                    if session.mistake:
                        raise session.mistake from error
                    raise
            if session.failure:
                raise session.failure
        for refusal in session.refusals:
            reason = refusal.body["error"]["param"] or refusal.body["error"]["code"]
            if reason not in self._reported:
                self._reported.add(reason)
                self._notify(f"The gateway refused a call, and the flow went on: {refusal}")
        pairing.fill(episode, result, session)
        self._mask_untrained(episode, flow)

    def _mask_untrained(self, episode: Episode, flow: Rollout) -> None:
        for trajectory in episode.trajectories:
            role = self._roles.get(trajectory.name)
            if trajectory.name in self._others and any(step.response_ids for step in trajectory.steps):
                raise ValueError(
                    f"The role '{trajectory.name}' has an endpoint of its own, but its calls went to the policy. "
                    f"Build its client from config.url_for('{trajectory.name}')."
                )
            if (role and not role.train) or (flow.trained is not None and trajectory.name not in flow.trained):
                for step in trajectory.steps:
                    step.response_mask = [0] * len(step.response_ids)


def role_endpoints(config: Config) -> dict[str, Endpoint]:
    endpoints = {}
    for name, role in config.actor_rollout_ref.rollout.agent.roles.items():
        if bool(role.base_url) != bool(role.model):
            raise ConfigError(
                f"actor_rollout_ref.rollout.agent.roles.{name} needs both base_url and model, or neither."
            )
        if role.base_url and role.model:
            endpoints[name] = Endpoint(role.base_url, role.model, role.api_key_env)
    return endpoints


def _turn_off_dspy_cache(notify: Callable[[str], None]) -> None:
    """Turn off DSPy's default cache. Its keys leave out the URL, so one episode's reply would answer for others."""
    if configure := getattr(sys.modules.get("dspy"), "configure_cache", None):
        configure(enable_disk_cache=False, enable_memory_cache=False)
        notify("DSPy's cache is now off in this process, since a cached reply was not sampled.")


async def _run(function: Callable[..., Any], task: Task, config: AgentConfig) -> Any:
    async def run_async(work: Any) -> Any:
        OWN_URL.set(config.base_url)
        try:
            return await work
        finally:
            await config._close()

    # In a list, so that `call` does not await on this loop what a plain function returns.
    def start() -> list[Any]:
        OWN_URL.set(config.base_url)
        return [function(task, config)]

    (result,) = start() if inspect.iscoroutinefunction(function) else await call(start)
    # Aside: a blocking client in an async flow would stop the loop that has to answer it.
    return await call_aside(run_async(result)) if inspect.isawaitable(result) else result
