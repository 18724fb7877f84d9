"""The compact style: one growing transcript, in which each step lists the best papers that it added."""

from typing import Any

from agent_r1 import Action, Observation
from agent_r1.flow.environment import Transition
from agent_r1.flow.short_calls import with_short_calls
from agent_r1.trajectory import Message
from recipes.paper_search import prompts
from recipes.paper_search.env.search_env import PaperSearchEnv

VERBS = {"search": ("search", "query"), "expand": ("expand", "paper_id")}


class CompactPaperSearchEnv(PaperSearchEnv):
    async def reset(self, **row: Any) -> Observation:
        self.tool_schemas = None
        self._messages: list[Message] = [{"role": "system", "content": prompts.COMPACT_SYSTEM}]
        self._known: set[str] = set()
        return await super().reset(**row)

    async def step(self, action: Action) -> Transition:
        self._messages.append({"role": "assistant", "content": action.text})
        return await super().step(with_short_calls(action, VERBS))

    def _observe(self, feedback: str) -> Observation:
        new = [entry for entry in self.pool.best_first() if entry.paper.id not in self._known]
        self._known.update(self.pool.entries)
        words = self._settings.abstract_words
        lines = [prompts.paper_entry(entry.paper, None, words) for entry in new[: self._settings.shown_papers]]
        lines += [f"Refused: {call.refusal}" for call in self._calls if call.refusal]
        results = "\n".join(filter(None, [*lines, feedback])) or prompts.NOTHING_NEW
        self._messages.append({"role": "user", "content": results if self._messages[1:] else self._query.text})
        return Observation(messages=list(self._messages), anchor=self._anchor())
