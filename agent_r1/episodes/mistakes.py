"""Telling the policy's own mistakes, which are trained on, from failures, which never are."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from agent_r1.episodes.outcomes import record_outcome
from agent_r1.errors import AgentR1Error
from agent_r1.flow.base import PromptTooLongError
from agent_r1.gateway.structured import MisfitError
from agent_r1.trajectory import Episode, Outcome, Termination

LAST_REPLY = "last_reply"
"""The key of the artifact that holds a failed episode's last reply, if that reply may be to blame."""
CAUSE_CHARACTERS = 1000
PARTICULARS = re.compile(r"""\b(?![45]\d\d\b)[\w-]*\d[\w-]*|\breq[_-]\w+|(?<=: )(['"])[^\n]*\1$""")
"""The parts of an error message that vary by episode. An HTTP status such as 503 is not one: it names a cause."""
OUTAGES = (AgentR1Error, ConnectionError, MemoryError)
OUTAGES_OF_CLIENTS = ("APIConnectionError", "InternalServerError", "RateLimitError", "TransportError")


def cause_of(error: str) -> str:
    """The message without what differs from one episode to the next: ids, numbers and quoted values."""
    return PARTICULARS.sub("_", error[:CAUSE_CHARACTERS])


def by_cause(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """The failed episodes grouped by cause, the most common first."""
    causes = defaultdict(list)
    for episode in episodes:
        if episode.error:
            causes[cause_of(episode.error)].append(episode)
    return sorted(causes.values(), key=len, reverse=True)


def is_outage(error: BaseException) -> bool:
    return any(isinstance(each, OUTAGES) or _is_named(each, OUTAGES_OF_CLIENTS) for each in _with_causes(error))


def ending_of_mistake(error: BaseException, policy_errors: Sequence[str]) -> Termination | None:
    """The termination for an error that is the policy's mistake, or None. Frameworks wrap errors, so causes count."""
    if any(isinstance(each, PromptTooLongError) for each in _with_causes(error)):
        return Termination.PROMPT_TOO_LONG
    is_named = isinstance(error, MisfitError) or any(_is_named(each, policy_errors) for each in _with_causes(error))
    if is_named and not is_outage(error):
        return Termination.POLICY_ERROR
    return None


def end_in_mistake(episode: Episode, ending: Termination, reward: float | None) -> None:
    """End the episode as the policy's mistake. Without a `reward`, it gets the usual no-answer penalty."""
    for trajectory in episode.policy_trajectories:
        trajectory.reward = reward or 0.0
        trajectory.steps[-1].reward += trajectory.reward
    episode.termination, episode.score = ending, episode.policy_trajectories[-1].total_reward
    episode.outcome = Outcome(answered=False, is_mistake=True, has_set_reward=reward is not None)
    record_outcome(episode)


def advice(failed: Episode) -> str:
    if LAST_REPLY not in failed.artifacts:
        return ""
    name = str(failed.error).partition(":")[0]
    return (
        "\nIt followed a reply of the model. If such replies are to blame, train against them with "
        f"'actor_rollout_ref.rollout.agent.policy_errors=[{name}]'."
    )


def _is_named(error: BaseException, names: Sequence[str]) -> bool:
    """Whether the error's class or a base is in `names`, written as `ValidationError` or `json.JSONDecodeError`."""
    wanted = [name.replace(":", ".").split(".") for name in names]
    return any(
        parts[-1] == kind.__name__ and (len(parts) == 1 or parts[0] == kind.__module__.partition(".")[0])
        for kind in type(error).__mro__
        for parts in wanted
    )


def _with_causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    yield error
    causes = [*(error.exceptions if isinstance(error, BaseExceptionGroup) else ()), error.__cause__]
    for cause in filter(None, causes if depth else ()):
        yield from _with_causes(cause, depth - 1)
