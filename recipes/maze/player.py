"""The scripted policy of the warm start. It walks a shortest path."""

from collections.abc import Callable, Mapping
from typing import Any

from agent_r1 import Message, Task
from recipes.maze.env.game import generate


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    def player(messages: list[Message]) -> str:
        maze = generate(task["seed"], task["size"], task["max_distance"])
        for _ in range(sum(each["role"] == "assistant" for each in messages)):
            maze = maze.moved(maze.best_moves()[0])
        return f"{maze.best_moves()[0].capitalize()}."

    return player
