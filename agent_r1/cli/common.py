"""What several verbs need."""

from agent_r1.errors import reporting_errors

__all__ = ["positive", "reporting_errors"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
