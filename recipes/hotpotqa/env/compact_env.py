"""The compact style: one growing transcript, in which each passage is shown once."""

from typing import Any

from agent_r1 import Message, Observation
from recipes.hotpotqa import prompts
from recipes.hotpotqa.env.corpus import Passage
from recipes.hotpotqa.env.search_env import SearchEnv


class CompactSearchEnv(SearchEnv):
    short_calls = {"search": "search"}

    async def reset(self, **row: Any) -> Observation:
        self._messages: list[Message] = [{"role": "system", "content": prompts.COMPACT_SYSTEM}]
        self._shown: set[Passage] = set()
        return await super().reset(**row)

    def _observe(self, feedback: str) -> Observation:
        new = [hit for hit in dict.fromkeys(sum(self._found.values(), ())) if hit not in self._shown]
        self._shown.update(new)
        passages = "".join(map(self._line, new)) + feedback
        text = prompts.compact_turn(self._question, passages, is_first=not self._steps)
        if self.last_reply is not None:
            self._messages.append({"role": "assistant", "content": self.last_reply})
        self._messages.append({"role": "user", "content": text})
        anchor = " ".join(map(str, sorted(passage.id for passage in self._shown)))
        return Observation(messages=list(self._messages), anchor=anchor)
