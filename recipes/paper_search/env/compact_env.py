"""The compact style: one growing transcript, in which each step lists the best papers that it added."""

from typing import Any

from agent_r1 import Message, Observation
from recipes.paper_search import prompts
from recipes.paper_search.env.search_env import PaperSearchEnv


class CompactPaperSearchEnv(PaperSearchEnv):
    short_calls = {"search": "search", "expand": "expand"}

    async def reset(self, **row: Any) -> Observation:
        self._messages: list[Message] = [{"role": "system", "content": prompts.COMPACT_SYSTEM}]
        self._known: set[str] = set()
        return await super().reset(**row)

    def _observe(self, feedback: str) -> Observation:
        new = [entry for entry in self.pool.best_first() if entry.paper.id not in self._known]
        self._known.update(self.pool.entries)
        words = self._settings.abstract_words
        lines = [prompts.paper_entry(entry.paper, None, words) for entry in new[: self._settings.shown_papers]]
        lines += [f"Refused: {call.refusal}" for call in self._calls if call.refusal]
        results = "\n".join(filter(None, [*lines, feedback])) or prompts.NOTHING_NEW
        if self.last_reply is not None:
            self._messages.append({"role": "assistant", "content": self.last_reply})
        self._messages.append({"role": "user", "content": self._query.text if self.last_reply is None else results})
        return Observation(messages=list(self._messages), anchor=self._anchor())
