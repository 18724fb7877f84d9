"""Errors whose message is written for the user: the command line prints them without a traceback."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

Notify = Callable[[str], None]
"""A callback that shows the user a warning or a note."""


class AgentR1Error(Exception):
    """A problem that the user can fix; the message names the cause and the remedy."""


class ConfigError(AgentR1Error):
    """A setting is unknown, out of range or at odds with another."""


class DataError(AgentR1Error):
    """A task file cannot be used."""


class RunError(AgentR1Error):
    """A run cannot start or go on."""


class FatalError(RunError):
    """An error that stops the whole run from within an episode, as the other episodes cannot be trusted either."""


class SandboxError(FatalError):
    """The sandbox cannot start. Nothing that code does within one raises this."""


class SamplerFailure(RunError):
    """The sampler has died, fallen silent or answered wrongly. The learners are intact, so the run can be saved."""


REPORTED = (AgentR1Error, OSError, KeyboardInterrupt)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the right one."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names) or '(none)'}."


def install_advice(extra: str) -> str:
    """A sentence with the pip command that installs an extra. pip needs no index for a package that is installed."""
    root, extra = Path(__file__).parent.parent, extra.replace("_", "-")
    package = ["-e", f"{root}[{extra}]"] if (root / "constraints.txt").is_file() else [f"agent_r1[{extra}]"]
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *package])}"


def reporting_errors(work: Callable[[], object]) -> int:
    """Run `work` and return an exit status. An error that the user can fix is printed without a traceback."""
    try:
        work()
    except REPORTED as error:
        return _report(error)
    return 0


@contextmanager
def exit_on_error() -> Iterator[None]:
    """A context that ends a script with the message of an error that the user can fix, and no traceback."""
    try:
        yield
    except REPORTED as error:
        sys.exit(_report(error))


def _report(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signal_number", signal.SIGINT)
    print(f"Error: {error}", file=sys.stderr)
    return 1
