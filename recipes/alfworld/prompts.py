"""ALFWorld prompts. They name no verb for placing an object, as that differs between the games' grammars."""

import re
from collections.abc import Sequence

from agent_r1 import Message
from agent_r1.chat import hermes

COMPACT = "compact"
"""The name of the prompt style that transcript.py implements."""
GOAL_MARK = "Your task is to:"
BANNER = "-= Welcome to TextWorld, ALFRED! =-"
SYSTEM = "You carry out a household task in a text game, one command at a time."
REQUESTS = {
    "reasoning": "Reason briefly between <think> and </think>. Then call env_step once, with an admissible command.",
    "short": "Reply only with a call like this one, with the best admissible command in place of look:\n{}",
}


def split_opening(text: str) -> tuple[str, str]:
    """Split a game's first text into the view of the room and the goal."""
    view, mark, goal = text.partition(GOAL_MARK)
    if not mark:
        raise ValueError(f"The game does not open with '{GOAL_MARK}', as ALFWorld's do, but with {text!r:.200}.")
    return view.replace(BANNER, "").strip(), goal.strip()


def step_prompt(
    style: str,
    goal: str,
    history: Sequence[str],
    notice: str,
    view: str,
    commands: Sequence[str],
    write_call: hermes.WriteCall = hermes.write_call,
) -> list[Message]:
    """The prompt of one step. What changes least comes first, so that an episode's steps share a long prefix."""
    numbered = "\n".join(f"{number}. {command}" for number, command in enumerate(history, 1))
    parts = [
        f"{GOAL_MARK} {goal}",
        f"Your commands so far:\n{numbered or 'none'}",
        notice,
        f"Observation: {view}",
        f"Admissible commands: {', '.join(command for command in commands if command != 'help')}",
        REQUESTS[style].format(write_call("env_step", {"command": "look"})),
    ]
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def read_step_prompt(text: str) -> tuple[str, str]:
    """Read the observation and the goal back from a step's prompt."""
    (found,) = re.findall(rf"(?s){GOAL_MARK} (.*?)\n.*\nObservation: (.*)\n\nAdmissible commands: ", text)
    return found[1], found[0]
