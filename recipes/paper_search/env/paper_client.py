"""A client for the Semantic Scholar Graph API, and for the local paper service, which has the same routes."""

import asyncio
from contextlib import suppress
from datetime import date, timedelta
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from pydantic import AliasChoices, BaseModel, Field, model_validator

from agent_r1.services.http import ServiceClient, ServiceError
from recipes.paper_search.env.replies import M, parsed
from recipes.paper_search.env.shared_results import SharedResults
from recipes.paper_search.papers import Paper, find_arxiv_id, one_line, submitted_by

FIELDS = "title,abstract,year,publicationDate,externalIds"
PAGE_SIZE = 100
MAX_PAGES = 5
MAX_IN_FLIGHT = 16
CACHED_CALLS = 4096
NOT_FOUND = 404


class Record(BaseModel):
    """A paper as the API gives it. Any field may be null, even the id for a reference that it could not resolve."""

    paperId: str | None
    title: str | None = None
    abstract: str | None = None
    year: int | None = None
    publicationDate: str | None = None
    externalIds: dict[str, Any] | None = None

    def paper(self, before: date | None) -> Paper | None:
        """The record as a `Paper`, or None unless it has an id and a title, and surely appeared before that day."""
        arxiv = find_arxiv_id((self.externalIds or {}).get("ArXiv"))
        if not (self.paperId and self.title) or (before and self._public_by(arxiv) >= before):
            return None
        return Paper(arxiv or self.paperId, self.paperId, one_line(self.title), one_line(self.abstract or ""))

    def _public_by(self, arxiv: str | None) -> date:
        days = [submitted_by(arxiv) if arxiv else date.max]
        for day in (self.publicationDate, f"{self.year}-12-31"):
            with suppress(ValueError):
                days.append(date.fromisoformat(day or ""))
        return min(days)


class Link(BaseModel):
    record: Record = Field(validation_alias=AliasChoices("citingPaper", "citedPaper"))


class SearchPage(BaseModel):
    total: int | None = None
    data: list[Record] | None = None
    next: int | None = None

    @model_validator(mode="after")
    def _has_results(self) -> Self:
        if self.data is None and self.total is None:
            raise ValueError("it has neither data nor total")
        return self

    @property
    def records(self) -> list[Record]:
        return self.data or []


class LinkPage(BaseModel):
    data: list[Link] | None
    """The links, or null where the publisher withholds the list."""
    next: int | None = None

    @property
    def records(self) -> list[Record]:
        return [link.record for link in self.data or []]


class Listing(NamedTuple):
    route: str
    limit: int
    before: date | None
    query: str | None = None


class PaperClient:
    """A caching client of the paper service.

    `before` is the cut-off date. The service is asked to apply it, and each record is checked again.
    """

    def __init__(self, client: ServiceClient) -> None:
        self._client = client
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._listings = SharedResults.one_by_one(self._read_pages, CACHED_CALLS)
        self._records = SharedResults.one_by_one(self._read_record, CACHED_CALLS)

    async def search(self, query: str, limit: int, before: date | None) -> list[Paper]:
        # The API finds nothing for a hyphenated word.
        return (await self._listings.get([Listing("paper/search", limit, before, query.replace("-", " "))]))[0]

    async def linked(self, paper: Paper, citations: int, references: int, before: date | None) -> list[Paper]:
        """Up to so many papers that cite this one, then papers that it cites. Only those with an abstract count."""
        route = f"paper/{quote(paper.service_id, safe='/:')}"
        wanted = [Listing(f"{route}/citations", citations, before), Listing(f"{route}/references", references, before)]
        citing, cited = await self._listings.get(wanted)
        return [*citing, *cited]

    async def look_up(self, arxiv_ids: list[str], before: date | None) -> list[Paper]:
        """The papers with these arXiv ids that the service knows, and that appeared before that day."""
        return [paper for record in await self._records.get(arxiv_ids) if record and (paper := record.paper(before))]

    async def _read_record(self, arxiv_id: str) -> Record | None:
        return await self._get(Record, f"paper/ARXIV:{arxiv_id}", {})

    async def _read_pages(self, listing: Listing) -> list[Paper]:
        route, limit, before, query = listing
        if not limit:
            return []
        params: dict[str, Any] = {"offset": 0, "limit": PAGE_SIZE}
        if query is not None:
            params |= {"query": query, "limit": min(2 * limit, PAGE_SIZE)}
        if before and not route.endswith("/references"):
            params["publicationDateOrYear"] = f":{before - timedelta(days=1)}"
        papers: dict[str, Paper] = {}
        for _ in range(MAX_PAGES):
            page = await (self._get(LinkPage, route, params) if query is None else self._get(SearchPage, route, params))
            if page is None:
                break
            for record in page.records:
                if (paper := record.paper(before)) and (paper.abstract or query is not None):
                    papers.setdefault(paper.id, paper)
            if page.next is None or len(papers) >= limit:
                break
            params["offset"] = page.next
        return list(papers.values())[:limit]

    async def _get(self, model: type[M], route: str, params: dict[str, Any]) -> M | None:
        """GET a route and parse its reply. None if the service has no such paper: any other 404 is a wrong URL."""
        async with self._slots:
            try:
                reply = await self._client.get(route, {"fields": FIELDS, **params})
            except ServiceError as error:
                if error.status == NOT_FOUND and "Paper with id" in str(error):
                    return None
                raise
        return parsed(model, reply, f"{self._client.url}/{route}", "the Semantic Scholar Graph API")
