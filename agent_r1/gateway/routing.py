"""Keeping each episode's calls its own, where an agent takes its URL from something that all episodes share."""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
EPISODE_URL = re.compile(r"http://127\.0\.0\.1:\d+/([0-9a-f]{32})/\d+")
CALLER_HEADER = "x-agent-r1-caller"
OWN_URL: ContextVar[str] = ContextVar("own_url", default="")
"""The first URL of the episode whose code is running."""
SHARED_URL = (
    "Several episodes call one URL, so their calls cannot be told apart. Build the client from each episode's "
    "config.base_url, run the agent with the flow `command`, or set actor_rollout_ref.rollout.agent.max_concurrency=1."
)


def url_is_in_environment() -> bool:
    return any(EPISODE_URL.match(os.environ.get(name, "")) for name in URL_VARIABLES)


@cache
def mark_calls() -> None:
    """The SDKs all send through httpx. Only requests to an episode's URL are touched."""
    for library in filter(find_spec, ("httpx", "httpx2")):
        module = import_module(library)
        for client in (module.Client, module.AsyncClient):
            client.send = _marking(client.send)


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
