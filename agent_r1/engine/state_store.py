"""The states that a model reached at the ends of prompts and replies, for requests that go on from there."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from agent_r1.engine.row_cache import RowCache, State, gather


class StateStore:
    def __init__(self) -> None:
        self._rows: OrderedDict[bytes, RowCache] = OrderedDict()
        self._bytes = 0

    def add(self, tokens: Sequence[int], state: State) -> State:
        """Keep a copy of the state that follows `tokens`, and return it."""
        if (key := _key(tokens)) not in self._rows:
            self._rows[key] = gather([state])
            self._bytes += self._rows[key].nbytes()
        return self._rows[key], 0

    def longest_prefix(self, tokens: Sequence[int]) -> State | None:
        key = max(filter(_key(tokens).startswith, self._rows), key=len, default=None)
        if key is None:
            return None
        self._rows.move_to_end(key)
        return self._rows[key], 0

    def shrink(self, max_bytes: float) -> None:
        """Evict the least recently used states until the rest fit in `max_bytes`."""
        while self._rows and self._bytes > max_bytes:
            self._bytes -= self._rows.popitem(last=False)[1].nbytes()


def _key(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()
