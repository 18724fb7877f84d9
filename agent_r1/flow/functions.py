"""Flows that are plain functions, and reach the model through an OpenAI client."""

import functools
import random
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from agent_r1.flow.base import FLOWS

if TYPE_CHECKING:
    from openai import AsyncOpenAI

DEFAULT_ROLE = "agent"
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""The gateway speaks plain HTTP, and loading certificates is most of what a client costs."""


@dataclass(kw_only=True)
class AgentConfig:
    """What one episode of a `@rollout` flow gets. Its URLs work until the flow returns."""

    base_url: str
    model: str
    session_uid: str
    is_validation: bool
    sampling_params: dict[str, Any]
    """For information: the gateway samples with these, whatever a request says."""
    rng: random.Random
    url_for: Callable[[str], str]
    """Each call gives the URL of a new trajectory with that name."""
    api_key: str = "unused"
    _http_client: Any = field(default=None, repr=False)

    def async_client(self, name: str | None = None) -> "AsyncOpenAI":
        """A client for `base_url`, or for a new trajectory. It takes far less time to build than one of your own."""
        from openai import AsyncOpenAI

        url = self.base_url if name is None else self.url_for(name)
        return AsyncOpenAI(base_url=url, api_key=self.api_key, **self._client_options())

    def _client_options(self) -> dict[str, Any]:
        self._http_client = self._http_client or _shared_client_class()(verify=NO_CERTIFICATES, trust_env=False)
        return {"http_client": self._http_client, "timeout": None}

    async def _close(self) -> None:
        if self._http_client:
            await self._http_client.close_for_all()


@functools.cache
def _shared_client_class() -> Any:
    from openai import DefaultAsyncHttpxClient

    class SharedClient(DefaultAsyncHttpxClient):
        """An episode's clients share it, so one that is closed must leave it open."""

        close_for_all = DefaultAsyncHttpxClient.aclose

        async def aclose(self) -> None:
            pass

    return SharedClient


class Rollout:
    """A flow function, with the name of the trajectory that its `base_url` records."""

    def __init__(
        self, function: Callable[..., Any], name: str = DEFAULT_ROLE, trained: Sequence[str] | None = None
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name
        self.trained = trained
        """The only names of trajectories to train, if there is such a list."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@overload
def rollout(function: Callable[..., Any], /) -> Rollout: ...
@overload
def rollout(*, name: str = ..., register: str | None = ...) -> Callable[[Callable[..., Any]], Rollout]: ...
def rollout(
    function: Callable[..., Any] | None = None, /, *, name: str = DEFAULT_ROLE, register: str | None = None
) -> Any:
    """Make a flow of `function(task, config)`, sync or async, that returns an Episode, a Trajectory or nothing."""

    def decorate(function: Callable[..., Any]) -> Rollout:
        flow = Rollout(function, name)
        if register:
            FLOWS.add(register, flow)
        return flow

    return decorate if function is None else decorate(function)
