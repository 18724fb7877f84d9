"""Scores from a service with vLLM's /classify route."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from agent_r1.services.http import ServiceClient, ServiceError
from recipes.paper_search import prompts
from recipes.paper_search.env.replies import parsed
from recipes.paper_search.env.shared_results import SharedResults
from recipes.paper_search.papers import Paper
from recipes.paper_search.settings import Settings

BATCH_SIZE = 32
CACHED_SCORES = 65536
IN_FLIGHT_OWN, IN_FLIGHT_REMOTE = 2, 16
"""The most requests in flight to the run's own selector, which scores one batch at a time, and to a remote one.

The rest wait here, where no time-out runs.
"""


class Classification(BaseModel):
    index: int
    probs: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)]


class Classifications(BaseModel):
    data: list[Classification]


class SelectorClient:
    def __init__(self, client: ServiceClient, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._slots = asyncio.Semaphore(IN_FLIGHT_REMOTE if settings.selector_url else IN_FLIGHT_OWN)
        self._scores = SharedResults(self._classify, BATCH_SIZE, CACHED_SCORES)

    async def scores(self, query: str, papers: Sequence[Paper]) -> list[float]:
        """How well each paper meets the query, from 0 to 1."""
        return await self._scores.get([(query, paper) for paper in papers])

    async def _classify(self, pairs: list[tuple[str, Paper]]) -> list[float]:
        template = self._settings.selector_prompt or prompts.SELECTOR
        texts = [prompts.selector_input(template, *pair) for pair in pairs]
        async with self._slots:
            body = {"model": self._settings.selector_model, "input": texts}
            reply = await self._client.post("classify", body, repeatable=True)
        address = f"{self._client.url}/classify"
        results = parsed(Classifications, reply, address, "a classifier that gives probabilities").data
        if sorted(result.index for result in results) != list(range(len(texts))):
            raise ServiceError(f"{address} did not give one result for each of {len(texts)} inputs. See its log.")
        last = {result.index: result.probs[-1] for result in results}
        is_score = self._settings.selector_last_class == "relevant"
        return [last[index] if is_score else 1 - last[index] for index in range(len(texts))]
