"""An episode's earlier turns. A prompt that continues one keeps its ids, and so its computation."""

from dataclasses import dataclass

from agent_r1.model_input import ModelInput


@dataclass
class _Text:
    """The text of the latest of several turns that continue each other. The earlier ones share it as prefixes."""

    whole: str


@dataclass(frozen=True)
class Turn:
    """A text, and the ids that it was read or sampled as."""

    text: _Text
    characters: int
    ids: ModelInput


class Turns:
    def __init__(self) -> None:
        self._turns = [Turn(_Text(""), 0, ModelInput.of([]))]

    def split(self, text: str) -> tuple[Turn, str]:
        """The latest turn that the text continues, which may be the empty one, and the text that follows it."""
        turn = next(turn for turn in reversed(self._turns) if text.startswith(turn.text.whole[: turn.characters]))
        return turn, text[turn.characters :]

    def add(self, text: str, ids: ModelInput, continued: Turn) -> None:
        shared = continued.text if text.startswith(continued.text.whole) else _Text(text)
        shared.whole = text
        self._turns.append(Turn(shared, len(text), ids))
