"""Maze prompts. They are the same for every maze, so only the picture tells one from another."""

from agent_r1 import Message

QUESTION = (
    "<image>The red circle must reach the green square, and cannot pass grey walls. "
    "Should it move up, down, left or right? Answer with one word."
)
NEXT_MOVE = "<image>And now?"


def first_prompt() -> list[Message]:
    return [{"role": "user", "content": QUESTION}]
