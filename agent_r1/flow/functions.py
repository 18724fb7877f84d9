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
"""An SSL context without certificates, which are slow to load and which the gateway's plain HTTP does not need."""


@dataclass(kw_only=True)
class AgentConfig:
    """The gateway's URLs and the settings for one episode of a `@rollout` flow. The URLs work until it returns."""

    base_url: str
    model: str
    session_uid: str
    is_validation: bool
    sampling_params: dict[str, Any]
    """The run's sampling parameters, for information: the gateway uses these, whatever a request says."""
    rng: random.Random
    url_for: Callable[[str], str]
    """A function that gives, at each call, the base URL of a new trajectory with that name."""
    api_key: str = "unused"
    _http_client: Any = field(default=None, repr=False)

    def async_client(self, name: str | None = None) -> "AsyncOpenAI":
        """An OpenAI client for `base_url`, or for a new trajectory `name`. It is far quicker to build than your own."""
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
        """The HTTP client that an episode's OpenAI clients share. Closing one of those leaves it open."""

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
        """The names of the trajectories to train. None trains all."""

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
