"""The compact style: one growing transcript, in which each passage is shown once."""

from typing import Any

from agent_r1 import Action, Observation
from agent_r1.flow.environment import Transition
from agent_r1.flow.short_calls import with_short_calls
from agent_r1.trajectory import Message
from recipes.hotpotqa import prompts
from recipes.hotpotqa.env.corpus import Passage
from recipes.hotpotqa.env.search_env import SearchEnv


class CompactSearchEnv(SearchEnv):
    async def reset(self, **row: Any) -> Observation:
        self.tool_schemas = None
        self._messages: list[Message] = [{"role": "system", "content": prompts.COMPACT_SYSTEM}]
        self._shown: set[Passage] = set()
        return await super().reset(**row)

    async def step(self, action: Action) -> Transition:
        self._messages.append({"role": "assistant", "content": action.text})
        return await super().step(with_short_calls(action, {"search": ("search", "query")}))

    def _observe(self, feedback: str) -> Observation:
        new = [hit for hit in dict.fromkeys(sum(self._found.values(), ())) if hit not in self._shown]
        self._shown.update(new)
        passages = "".join(map(self._line, new)) + feedback
        text = prompts.compact_turn(self._question, passages, is_first=not self._steps)
        self._messages.append({"role": "user", "content": text})
        anchor = " ".join(map(str, sorted(passage.id for passage in self._shown)))
        return Observation(messages=list(self._messages), anchor=anchor)
