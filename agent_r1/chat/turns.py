"""An episode's earlier turns. A prompt that continues one keeps its ids, and so its computation."""

from dataclasses import dataclass

from agent_r1.model_input import ModelInput


@dataclass
class _Text:
    """That of the latest among turns that continue each other. The earlier ones are its beginnings."""

    whole: str


@dataclass(frozen=True)
class Turn:
    """A text, and the ids that it was read or sampled as."""

    text: _Text
    characters: int
    ids: ModelInput


class Turns:
    def __init__(self) -> None:
        self._turns: list[Turn] = []

    def continued_by(self, text: str) -> Turn | None:
        latest_first = reversed(self._turns)
        return next((turn for turn in latest_first if text.startswith(turn.text.whole[: turn.characters])), None)

    def add(self, text: str, ids: ModelInput, continued: Turn | None) -> None:
        goes_on = continued is not None and text.startswith(continued.text.whole)
        shared = continued.text if continued and goes_on else _Text(text)
        shared.whole = text
        self._turns.append(Turn(shared, len(text), ids))
