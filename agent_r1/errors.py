"""Errors whose message is written for the user: the command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class AgentR1Error(Exception):
    """A problem that the user can mend; the message names the cause and the remedy."""


class ConfigError(AgentR1Error):
    """A setting is unknown, out of range or at odds with another."""


class DataError(AgentR1Error):
    """A task file cannot be used."""


class RunError(AgentR1Error):
    """A run cannot start or go on."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the right one."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names) or '(none)'}."
