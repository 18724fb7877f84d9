"""Searching arxiv.org with Google, through Serper."""

import asyncio
from datetime import date
from urllib.parse import urlsplit

from pydantic import BaseModel

from agent_r1.services.http import ServiceClient
from recipes.paper_search.env.paper_client import CACHED_CALLS, MAX_IN_FLIGHT, PaperClient
from recipes.paper_search.env.replies import parsed
from recipes.paper_search.env.shared_results import SharedResults
from recipes.paper_search.papers import Paper, find_arxiv_id

MAX_HITS = 10


class Hit(BaseModel):
    link: str


class Results(BaseModel):
    organic: list[Hit]


class SerperSearch:
    """A paper search that takes its links from Google, and their titles, abstracts and dates from the paper service."""

    def __init__(self, client: ServiceClient, papers: PaperClient) -> None:
        self._client = client
        self._papers = papers
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._hits = SharedResults.one_by_one(self._ask, CACHED_CALLS)

    async def search(self, query: str, limit: int, before: date | None) -> list[Paper]:
        (ids,) = await self._hits.get([f"{query} site:arxiv.org" + (f" before:{before}" if before else "")])
        return (await self._papers.look_up(ids, before))[:limit]

    async def _ask(self, query: str) -> list[str]:
        async with self._slots:
            reply = await self._client.post("search", {"q": query, "num": MAX_HITS}, repeatable=True)
        links = (urlsplit(hit.link) for hit in parsed(Results, reply, self._client.url, "Serper").organic)
        return list(dict.fromkeys(filter(None, (find_arxiv_id(link.netloc + link.path) for link in links))))
