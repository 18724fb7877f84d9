"""The services that episodes share: starting them, and one set of clients with their caches."""

import asyncio
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from agent_r1.errors import ConfigError
from agent_r1.services.http import ServiceClient
from agent_r1.services.managed import Service
from recipes.paper_search.env.corpus import require_corpus
from recipes.paper_search.env.paper_client import PaperClient
from recipes.paper_search.env.selector_client import SelectorClient
from recipes.paper_search.env.serper import SerperSearch
from recipes.paper_search.settings import Settings

PAPER_KEY, SERPER_KEY = "PAPER_SEARCH_API_KEY", "SERPER_API_KEY"
SEMANTIC_SCHOLAR = "api.semanticscholar.org"
SEMANTIC_SCHOLAR_REQUESTS_PER_SECOND = 1.0
REMOTE_ATTEMPTS = 7
"""The attempts at a remote paper service: half a minute of back-off, as its 429 need not say how long to wait."""


class Connections(NamedTuple):
    papers: ServiceClient
    serper: ServiceClient | None
    selector: ServiceClient | None


@dataclass(frozen=True)
class Runtime:
    papers: PaperClient
    source: PaperClient | SerperSearch
    selector: SelectorClient | None


def connect(settings: Settings) -> Connections:
    """Start or check the services that the settings need, and return their clients. Only a run's first call waits."""
    serper = _serper(settings).connect() if settings.search_source == "serper" else None
    papers = _papers(settings).connect()
    return Connections(papers, serper, _selector(settings).connect() if settings.reward == "selector" else None)


def current_runtime(settings: Settings) -> Runtime:
    return _runtime(settings, connect(settings), asyncio.get_running_loop())


@lru_cache(4)
def _runtime(settings: Settings, connections: Connections, loop: asyncio.AbstractEventLoop) -> Runtime:
    papers = PaperClient(connections.papers)
    source = SerperSearch(connections.serper, papers) if connections.serper else papers
    return Runtime(papers, source, SelectorClient(connections.selector, settings) if connections.selector else None)


def _papers(settings: Settings) -> Service:
    data_dir = settings.data_dir.expanduser().absolute()
    if not settings.paper_url:
        require_corpus(data_dir)
    is_public = urlsplit(settings.paper_url or "").hostname == SEMANTIC_SCHOLAR
    usual_rate = SEMANTIC_SCHOLAR_REQUESTS_PER_SECOND if is_public else None
    return Service(
        "paper",
        "recipes.paper_search.env.paper_server:create_app",
        {"data_dir": str(data_dir)},
        settings.paper_url,
        "recipe.paper_url",
        settings.service_timeout,
        # Semantic Scholar has no /health. A search also tries the key.
        health_route="paper/search?query=learning&limit=1" if settings.paper_url else "health",
        headers=_key_header(PAPER_KEY) if settings.paper_url else {},
        attempts=REMOTE_ATTEMPTS if settings.paper_url else ServiceClient.attempts,
        requests_per_second=settings.paper_requests_per_second or usual_rate,
    )


def _selector(settings: Settings) -> Service:
    return Service(
        "selector",
        "recipes.paper_search.env.selector_server:create_app",
        {"model": settings.selector_model, "device": settings.selector_device},
        settings.selector_url,
        "recipe.selector_url",
        settings.service_timeout,
    )


def _serper(settings: Settings) -> Service:
    if not (settings.serper_url and (headers := _key_header(SERPER_KEY))):
        raise ConfigError(f"recipe.search_source=serper needs a key in ${SERPER_KEY}, and recipe.serper_url.")
    url, timeout = settings.serper_url, settings.service_timeout
    return Service("Serper", "", {}, url, "recipe.serper_url", timeout, health_route=None, headers=headers)


def _key_header(variable: str) -> dict[str, str]:
    key = os.environ.get(variable, "").strip()
    return {"x-api-key": key} if key else {}
