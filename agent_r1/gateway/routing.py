"""Keeping each episode's calls its own, where an agent takes its URL from something that all episodes share."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

HOST = "127.0.0.1"
URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
EPISODE_URL = re.compile(r"http://127\.0\.0\.1:\d+/([0-9a-f]{32})/\d+")
CALLER_HEADER = "x-agent-r1-caller"
OWN_URL: ContextVar[str] = ContextVar("own_url", default="")
"""The first URL of the episode whose code is running."""
SHARED_URL = (
    "Several episodes call one URL, so their calls cannot be told apart. Build the client from each episode's "
    "config.base_url, run the agent with the flow `command`, or set actor_rollout_ref.rollout.agent.max_concurrency=1."
)
_UNDO = ExitStack()
_gateways = 0


def url_is_in_environment() -> bool:
    return any(EPISODE_URL.match(os.environ.get(name, "")) for name in URL_VARIABLES)


@contextmanager
def clients_routed() -> Iterator[None]:
    """Route users' clients for as long as any gateway of this process serves, and then undo all of it."""
    global _gateways
    _gateways += 1
    try:
        if _gateways == 1:
            _bypass_proxy()
            _mark_calls()
        yield
    finally:
        _gateways -= 1
        if not _gateways:
            _UNDO.close()


def _bypass_proxy() -> None:
    direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if direct != "*" and HOST not in direct.split(","):
        for name in ("no_proxy", "NO_PROXY"):
            if name in os.environ:
                _UNDO.callback(os.environ.update, {name: os.environ[name]})
            _UNDO.callback(os.environ.pop, name, None)
            os.environ[name] = f"{direct},{HOST}".lstrip(",")


def _mark_calls() -> None:
    """Patch httpx, which all the SDKs use, to mark each request to an episode's URL with the sending episode."""
    for module in map(import_module, filter(find_spec, ("httpx", "httpx2"))):
        for client in (module.Client, module.AsyncClient):
            client.send = _marking(client.send)
            _UNDO.callback(_unmark, client, client.send)


def _unmark(client: Any, marked: Any) -> None:
    # A tracer that has wrapped ours since must stay. Ours then does nothing outside an episode.
    if client.send is marked:
        client.send = marked.__wrapped__


def _marking(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def marked(client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        called, own = EPISODE_URL.match(url := str(request.url)), EPISODE_URL.match(OWN_URL.get())
        if called and own:
            request.headers[CALLER_HEADER] = own[1]
            if called[1] != own[1] and url_is_in_environment():
                request.url = type(request.url)(own[0] + url[called.end() :])
        return send(client, request, *args, **kwargs)

    return marked
