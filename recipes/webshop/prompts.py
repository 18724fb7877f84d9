"""WebShop prompts."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_r1 import Message
from agent_r1.chat import hermes

SYSTEM = (
    "You shop in an online store, one command at a time. search[words] finds products, and click[label] presses "
    "what the page shows in brackets. Open a product that meets the instruction, click its options, then Buy Now."
)
EXAMPLE_SEARCH = "search[blue cotton shirt]"
REMEMBERED_TURNS = 2
REMEMBERED_PAGE_CHARACTERS = 1800
REFUSALS = {
    "invalid_action_format": "Error: a command is search[words] or click[label].",
    "click_target_not_available": "Error: the page shows no such label.",
}


class Turn(NamedTuple):
    page: str
    command: str


def step_prompt(
    style: str,
    instruction: str,
    history: Sequence[Turn],
    notice: str,
    page: str,
    actions: Sequence[str],
    write_call: hermes.WriteCall = hermes.write_call,
) -> list[Message]:
    """The prompt of one step. What changes least comes first, so that an episode's steps share a long prefix."""
    parts = [f"Instruction: {instruction}"]
    for turn in history[-REMEMBERED_TURNS:]:
        earlier = "" if style == "short" else f"Earlier page:\n{turn.page[:REMEMBERED_PAGE_CHARACTERS]}\n"
        parts.append(f"{earlier}Your command: {turn.command}")
    parts += [
        notice,
        f"Current page:\n{page}",
        f"Available actions: {', '.join(actions)}",
        _request(style, actions, write_call),
    ]
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _request(style: str, actions: Sequence[str], write_call: hermes.WriteCall) -> str:
    if style != "short":
        return "Call env_step once, with one of the available actions."
    # A small model copies the example, so it has to be one that the page takes.
    command = next((action for action in actions if action.startswith("click[")), EXAMPLE_SEARCH)
    example = write_call("env_step", {"command": command})
    return f"Reply only with a call like this one, with the best available action:\n{example}"
