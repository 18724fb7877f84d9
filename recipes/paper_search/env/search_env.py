"""The environment: search and expand fill a pool of papers, from which each prompt is written afresh."""

import json
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agent_r1 import Action, BaseTool, Message, Observation, ToolEnv, ToolResponse, ToolResult, Transition
from recipes.paper_search import prompts
from recipes.paper_search.data_preprocess.rows import Query
from recipes.paper_search.env.pool import Entry, Pool
from recipes.paper_search.papers import Paper, one_line
from recipes.paper_search.reward_fn import REPEAT_PENALTY, call_reward, compute_score
from recipes.paper_search.runtime import current_runtime
from recipes.paper_search.settings import Settings

MAX_ARGUMENT_CHARACTERS = 300
FEWEST_ABSTRACT_WORDS = 10


@dataclass
class Call:
    tool: str
    argument: str
    refusal: str = ""
    results: list[tuple[Paper, float | None]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.tool}({json.dumps(self.argument, ensure_ascii=False)})"


class TextTool(BaseTool):
    """A tool of one argument. Its results reach the model through the pool, not through its response."""

    def __init__(self, name: str, description: str, argument: str, act: Callable[[Call], Awaitable[None]]) -> None:
        self.name, self.description, self._argument, self._act = name, description, argument, act
        properties = {argument: {"type": "string", "pattern": r"\w"}}
        self.parameters = {"type": "object", "properties": properties, "required": [argument]}

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        await self._act(Call(self.name, one_line(args[self._argument])[:MAX_ARGUMENT_CHARACTERS]))
        return ToolResponse("Done."), None, {}


class PaperSearchEnv(ToolEnv):
    """An environment in which search and expand calls collect papers.

    A reply's calls fetch and score concurrently, but are settled in the order written, so timing changes nothing.
    """

    stays_in_trainer = True
    short_calls: dict[str, str] | None = None

    def __init__(self, settings: Settings, fits: Callable[[list[Message], list[dict[str, Any]]], bool]) -> None:
        tools = [
            TextTool("search", "Search for papers by keywords.", "query", self._search),
            TextTool("expand", "Fetch the citations and references of a listed paper.", "paper_id", self._expand),
        ]
        # Each request has its own time-out, and waiting for a turn at a busy service is no fault.
        super().__init__(
            tools, tool_timeout=math.inf, max_parallel_calls=settings.max_parallel_calls, short_calls=self.short_calls
        )
        self.pool = Pool(settings.pool_threshold)
        self._settings = settings
        self._fits = fits
        self._calls: list[Call] = []
        self._history: list[str] = []
        self._searched: set[str] = set()
        self._counts = {"searches": 0, "expansions": 0, "refused_calls": 0}

    async def reset(self, **row: Any) -> Observation:
        await super().reset(**row)
        self._query = Query.of_task(row["raw_prompt"], row)
        self._before = min(filter(None, [self._query.cutoff, self._settings.cutoff_date]), default=None)
        self._runtime = current_runtime(self._settings)
        return self._observe("")

    async def step(self, action: Action) -> Transition:
        self._calls = []
        _, _, done, info = await super().step(action)
        reward = math.fsum(map(self._settle, self._calls))
        info = {**info, **self._counts, **self._figures()}
        if self.task_row.get("is_demonstration"):
            # A demonstration is worth keeping for what it earns, though it seldom finds every paper.
            del info["acc"]
        if done:
            return None, reward, True, info
        return self._observe(self.results_if_malformed), reward, False, info

    async def _reward_if_cut_short(self) -> float:
        """0 for an episode that is cut short: its calls have had their rewards, and there is no answer to wait for."""
        return 0.0

    # Calls start in the order written, so what these two do before they first wait is done in that order.
    async def _search(self, call: Call) -> None:
        self._calls.append(call)
        if call.argument.casefold() in self._searched:
            call.refusal = "already searched"
            return
        self._searched.add(call.argument.casefold())
        self._counts["searches"] += 1
        await self._score(
            call, await self._runtime.source.search(call.argument, self._settings.search_top_k, self._before)
        )

    async def _expand(self, call: Call) -> None:
        self._calls.append(call)
        entry = self.pool.find(call.argument)
        if entry is None or entry.expanded:
            call.refusal = "already expanded" if entry else "not among your papers"
            return
        entry.expanded = True
        self._counts["expansions"] += 1
        limits = self._settings.citations_limit, self._settings.references_limit
        await self._score(call, await self._runtime.papers.linked(entry.paper, *limits, self._before))

    async def _score(self, call: Call, papers: list[Paper]) -> None:
        selector = self._runtime.selector
        scores = await selector.scores(self._query.text, papers) if selector else [None] * len(papers)
        call.results = list(zip(papers, scores, strict=True))

    def _settle(self, call: Call) -> float:
        if call.refusal:
            self._counts["refused_calls"] += 1
            self._history.append(f"{call}: refused, {call.refusal}")
            return REPEAT_PENALTY
        new = self.pool.add(call.results, str(call))
        self._history.append(f"{call}: {len(new)} new papers")
        # The labels go into the reward alone. In the pool or the prompt, they would tell the model the answers.
        scores = [float(each.paper.id in self._query.answers) if each.score is None else each.score for each in new]
        cost = self._settings.search_cost if call.tool == "search" else self._settings.expand_cost
        return call_reward(scores, cost, self._settings)

    def _figures(self) -> dict[str, float]:
        entries = self.pool.entries
        if self._query.answers:
            return {"papers": len(entries), **compute_score("", "", self._query.answers, {"papers": entries})}
        found = any((entry.score or 0) >= self._settings.score_threshold for entry in entries.values())
        return {"papers": len(entries), "acc": float(found)}

    def _observe(self, feedback: str) -> Observation:
        best = self.pool.best_first()
        expanded, unexpanded = ([entry for entry in best if entry.expanded is state] for state in (True, False))
        for count, words in self._ever_shorter():
            listed = _entries(expanded[:count], words), _entries(unexpanded[:count], words)
            style, max_calls = self._settings.prompt_style, self._settings.max_parallel_calls
            messages = prompts.step_prompt(
                self._query.text, self._history, *listed, feedback, style, max_calls, self.write_call
            )
            if self._fits(messages, self.tool_schemas or []):
                break
        return Observation(messages=messages, anchor=self._anchor())

    def _anchor(self) -> str:
        return " ".join(sorted(entry.paper.id + "*" * entry.expanded for entry in self.pool.entries.values()))

    def _ever_shorter(self) -> Iterator[tuple[int, int]]:
        """Ever smaller sizes to try for a prompt: how many papers of each kind, and how many words per abstract."""
        words = self._settings.abstract_words
        while words:
            yield self._settings.shown_papers, words
            words = words // 2 if words >= 2 * FEWEST_ABSTRACT_WORDS else 0
        yield from ((count, 0) for count in range(self._settings.shown_papers, -1, -1))


def _entries(entries: list[Entry], abstract_words: int) -> list[str]:
    return [prompts.paper_entry(entry.paper, entry.score, abstract_words) for entry in entries]
