"""An episode token by token, for a person to read."""

from collections.abc import Iterator

from agent_r1.chat.format import ChatFormat
from agent_r1.chat.reply import describe_calls, read_reply
from agent_r1.trajectory import Episode, Step

Piece = tuple[str, str]
"""A text and its style."""


def transcript(episode: Episode, chat: ChatFormat) -> Iterator[Piece]:
    """An episode as styled text. Each trained token stands in brackets, so that the marks survive without colour."""
    yield f"Episode {episode.id}\n", "bold reverse"
    if episode.error:
        yield f"{episode.traceback}{episode.error}\n", "red"
        return
    for trajectory in episode.trajectories:
        history: list[int] = []
        for index, step in enumerate(trajectory.steps):
            yield f"{trajectory.name}, step {index}: reward {step.reward:g}, anchor {step.anchor!r:.80}\n", "bold cyan"
            yield from _step(step, history, chat)
            history = step.prompt_ids + step.response_ids
    metrics = "".join(f", {name} {value:g}" for name, value in episode.metrics.items())
    verdict = {True: ", correct", False: ", not correct", None: ""}[episode.is_correct]
    yield f"Ended by {episode.termination}: reward {episode.reward:g}{verdict}{metrics}\n", "bold"


def _step(step: Step, history: list[int], chat: ChatFormat) -> Iterator[Piece]:
    if not step.response_ids:
        yield f"(from another endpoint) {step.model_response}\n", "dim"
        return
    known = len(history) if step.prompt_ids[: len(history)] == history else 0
    if known:
        yield f"(the {known} tokens above)", "italic"
    yield chat.decode(step.prompt_ids[known:], keep_special=True), "dim"
    for token, trained in zip(step.response_ids, step.response_mask or [1] * len(step.response_ids), strict=True):
        text = chat.decode([token], keep_special=True)
        yield (f"[{text}]", "green") if trained else (text, "dim")
    yield "\n", ""
    reply = read_reply(step.model_response)
    if reply.ended_in_reasoning:
        yield "It ends inside its reasoning, so it holds neither an answer nor a call.\n", "yellow"
    for call in describe_calls(reply):
        yield f"Call: {' '.join(call.values())}\n", "yellow" if "problem" in call else "magenta"
