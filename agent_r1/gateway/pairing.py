"""Building an episode's trajectories from what its flow returned and the calls that the gateway recorded."""

from dataclasses import replace
from typing import Any

from agent_r1.flow.functions import DEFAULT_ROLE
from agent_r1.flow.reward import finite_reward, numbers_in
from agent_r1.gateway.session import Lane, Session
from agent_r1.trajectory import CUT_SHORT, Episode, Step, Termination, Trajectory

NO_CALL = (
    "Build its client from config.base_url. If it is, a cache has answered in the model's place: turn that off, as "
    "with dspy.LM(..., cache=False)."
)


def fill(episode: Episode, result: Any, session: Session) -> None:
    """Fill in the episode from the flow's result and the session's recorded calls.

    Steps that the flow lists are found by their id. If it lists none, each URL's calls are one trajectory.
    """
    if not isinstance(result, Episode | Trajectory | None):
        raise TypeError(f"A @rollout flow must return an Episode, a Trajectory or nothing, not {result!r:.80}.")
    given = result if isinstance(result, Episode) else Episode(trajectories=[result] if result else [])
    lanes = session.lanes
    answers = {call.id: call.answer for lane in lanes for call in lane.calls if call.answer and call.delivered}
    recorded = [Trajectory(name=lane.name, steps=_received(lane)) for lane in lanes]
    _name_after_urls(given.trajectories, lanes)
    if given.steps:
        available = {call_id: answer.step for call_id, answer in answers.items()}
        trajectories = [replace(each, steps=[_claim(s, available) for s in each.steps]) for each in given.trajectories]
        unused = sum(step.id in available and step.by_policy for trajectory in recorded for step in trajectory.steps)
    else:
        # The URL at which the policy spoke last goes last, so that the episode's last step is its last reply.
        latest = max(range(len(lanes)), key=lambda at: _last_call_of_policy(lanes[at]))
        recorded.append(recorded.pop(latest))
        trajectories, unused = _described([each for each in recorded if each.steps], given.trajectories), 0
    episode.trajectories = [trajectory for trajectory in trajectories if trajectory.steps]
    if not episode.trajectories:
        cause = session.refusals[-1] if session.refusals else NO_CALL
        raise ValueError(f"The flow got no reply through the gateway. {cause}")

    malformed = sum(answer.malformed_calls for answer in answers.values())
    counts = {"unused_calls": unused, "refused_calls": len(session.refusals), "malformed_tool_calls": malformed}
    misfits = sum(bool(answer.misfit) for answer in answers.values())
    counts |= {"misfit_replies": misfits} if misfits else {}
    tool_calls = sum(answer.tool_calls for answer in answers.values())
    episode.metrics = {"tool_calls": tool_calls} | numbers_in(given.metrics) | counts
    episode.artifacts, episode.score, episode.is_correct = given.artifacts, given.score, given.is_correct
    episode.termination = Termination(given.termination)
    episode.outcome.answered = given.outcome.answered
    if episode.termination in CUT_SHORT and 0 in (given.score, *(each.reward for each in trajectories[-1:])):
        episode.outcome.answered = False
    if episode.termination == Termination.STOP and any(step.truncated for step in episode.policy_steps[-1:]):
        episode.termination = Termination.RESPONSE_TOO_LONG


def _last_call_of_policy(lane: Lane) -> int:
    return max((call.number for call in lane.calls if call.answer and call.answer.step.by_policy), default=-1)


def _name_after_urls(trajectories: list[Trajectory], lanes: list[Lane]) -> None:
    """Name each unnamed trajectory after the URL that took its calls, or else after the flow."""
    names = {call.id: lane.name for lane in lanes for call in lane.calls}
    for trajectory in trajectories:
        if trajectory.name == DEFAULT_ROLE:
            called = [names[step.id] for step in trajectory.steps if step.id in names]
            in_use = [lane.name for lane in lanes if lane.calls]
            trajectory.name = (called or (in_use if len(in_use) == 1 else [lanes[0].name]))[0]


def _received(lane: Lane) -> list[Step]:
    return [call.answer.step for call in lane.calls if call.answer and call.delivered and not call.retried]


def _claim(step: Step, available: dict[str, Step]) -> Step:
    if step.id not in available:
        raise ValueError(
            f"A step has the id {step.id!r}, which is not that of a reply in this episode, or is in two steps. "
            "Write Step(id=response.id, ...), once for each call."
        )
    sampled = available.pop(step.id)
    anchor = sampled.anchor if step.anchor is None else str(step.anchor)
    reward = finite_reward(step.reward, "The flow")
    prompt: Any = sampled.prompt
    return replace(sampled, prompt_ids=prompt, reward=reward, anchor=anchor, action=step.action, metadata=step.metadata)


def _described(recorded: list[Trajectory], given: list[Trajectory]) -> list[Trajectory]:
    """The recorded trajectories, with the rewards of those that the flow gave without steps. Ambiguity raises."""
    if len(given) == len(recorded) == 1:
        return [replace(given[0], steps=recorded[0].steps)]
    for each in given:
        matches = [trajectory for trajectory in recorded if trajectory.name == each.name]
        if len(matches) > 1 or [other.name for other in given].count(each.name) > 1 or (recorded and not matches):
            raise ValueError(
                f"The trajectory '{each.name}' has no steps, and its name does not say which calls are its own. "
                "List them as Step(id=response.id)."
            )
        for match in matches:
            match.reward = each.reward
    return recorded
