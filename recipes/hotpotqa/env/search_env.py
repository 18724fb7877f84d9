"""The environment: a search tool, and a prompt that is written afresh from what the searches found."""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from agent_r1 import Action, BaseTool, Message, Observation, ToolEnv, ToolResponse, ToolResult, Transition
from agent_r1.chat.hermes import describe_tools
from agent_r1.errors import ConfigError
from recipes.hotpotqa import prompts
from recipes.hotpotqa.env.corpus import Passage
from recipes.hotpotqa.env.retriever import Retriever

MAX_QUERY_CHARACTERS = 300
TEMPLATE_TOKENS = 128
CHARACTERS_PER_TOKEN = 3
UNANSWERED = {"f1": 0.0}
"""An episode's metrics until the reward function replaces them, so one that never answers counts in the mean F1."""

Found = dict[str, tuple[Passage, ...]]


@dataclass(frozen=True)
class Limits:
    steps: int = 5
    prompt_tokens: int = 10240
    tokenizer: Any = None


class Search(BaseTool):
    description = "Search Wikipedia for passages."
    parameters = {
        "type": "object",
        "properties": {"query": {"type": "string", "pattern": r"\S"}},
        "required": ["query"],
    }

    def __init__(self, name: str, retriever: Retriever, found: Found) -> None:
        self.name = name
        self._retriever = retriever
        self._found = found

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        await self.look_up(args["query"][:MAX_QUERY_CHARACTERS])
        return ToolResponse("Done."), None, {}

    async def look_up(self, query: str) -> None:
        query = " ".join(query.split())
        # The place is taken first, so that the order of passages does not depend on which search ends first.
        self._found.setdefault(query, ())
        self._found[query] = await self._retriever.search(query)


class SearchEnv(ToolEnv):
    stays_in_trainer = True
    short_calls: dict[str, str] | None = None

    def __init__(
        self,
        retriever: Retriever,
        limits: Limits,
        passage_characters: int,
        max_parallel_calls: int,
        force_first_search: bool,
        search_timeout: float,
        prompt_style: str,
    ) -> None:
        if min(passage_characters, max_parallel_calls, search_timeout) <= 0:
            raise ConfigError("recipe.passage_characters, max_parallel_calls and search_timeout must be positive.")
        self._found: Found = {}
        self._search = Search("search", retriever, self._found)
        tools = [self._search, Search("wiki_search", retriever, self._found)]
        super().__init__(
            tools, tool_timeout=search_timeout, max_parallel_calls=max_parallel_calls, short_calls=self.short_calls
        )
        self.tool_schemas = None if self.short_calls else [self._search.schema]
        self._timeout_seconds = search_timeout
        self._limits = limits
        self._passage_characters = passage_characters
        self._first_search = force_first_search
        self._style = prompt_style
        self._steps = 0

    async def reset(self, **row: Any) -> Observation:
        await super().reset(**row)
        self._question = str(row["raw_prompt"][-1]["content"])
        if self._first_search:
            try:
                await asyncio.wait_for(self._search.look_up(self._question), self._timeout_seconds)
            except TimeoutError:
                raise TimeoutError(
                    f"No search result within recipe.search_timeout ({self._timeout_seconds:g} s)."
                ) from None
        return self._observe("")

    async def step(self, action: Action) -> Transition:
        _, reward, done, info = await super().step(action)
        info = {**info, **UNANSWERED}
        if done:
            return None, reward, True, info
        self._steps += 1
        return self._observe(self.results_if_malformed), reward, False, info

    def _observe(self, feedback: str) -> Observation:
        def prompt(passages: list[str]) -> list[Message]:
            may_search = self._steps + 1 < self._limits.steps
            return prompts.step_prompt(
                self._question, passages, list(self._found), feedback, self._style, may_search, self.write_call
            )

        frame = [describe_tools([self._search.schema]), *(message["content"] for message in prompt([]))]
        shown = self._fitting(self._limits.prompt_tokens - TEMPLATE_TOKENS - sum(map(self._tokens, frame)))
        anchor = " ".join(map(str, sorted(passage.id for passage in shown)))
        return Observation(messages=prompt([self._line(passage) for passage in shown]), anchor=anchor)

    def _fitting(self, room: int) -> list[Passage]:
        """The passages that fit in `room` tokens, in the order found.

        Where room is short, each search keeps its best hits, the newest search first.
        """
        hits = [(rank, -n, hit) for n, found in enumerate(self._found.values()) for rank, hit in enumerate(found)]
        kept = set()
        for passage in dict.fromkeys(hit for *_, hit in sorted(hits)):
            if (tokens := self._tokens(self._line(passage))) <= room:
                room -= tokens
                kept.add(passage)
        return [passage for passage in dict.fromkeys(hit for *_, hit in hits) if passage in kept]

    def _line(self, passage: Passage) -> str:
        return prompts.passage_line(passage.title, passage.text[: self._passage_characters])

    def _tokens(self, text: str) -> int:
        return _count_tokens(self._limits.tokenizer, text)


@lru_cache(8192)
def _count_tokens(tokenizer: Any, text: str) -> int:
    """The number of tokens in a text, estimated from its length where there is no tokenizer, as with an endpoint."""
    if tokenizer is None:
        return len(text) // CHARACTERS_PER_TOKEN
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))
