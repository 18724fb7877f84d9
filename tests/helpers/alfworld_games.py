"""Sample games in small rooms, which load fastest."""

import asyncio
from importlib.util import find_spec

import pytest

from agent_r1 import Action
from recipes.alfworld.alfworld_agent_flow import AlfworldAgentFlow

needs_engine = pytest.mark.skipif(not find_spec("alfworld"), reason="needs the extra: pip install -e '.[alfworld]'")
LAMP = "valid_unseen/look_at_obj_in_light-AlarmClock-None-DeskLamp-308"
MUG = "valid_unseen/pick_and_place_simple-Mug-None-Desk-308"
SEEN = "valid_seen/pick_and_place_simple-Book-None-SideTable-329"


def game_path(real_data, name):
    (path,) = (real_data / "alfworld/json_2.1.1" / name).glob("*/game.tw-pddl")
    return path


def play_game(task, player, style="compact"):
    """The prompts, and the last reward. `player` is a function of the messages, or a list of replies."""
    reply = player if callable(player) else lambda messages: player[len(messages) // 2]

    async def play():
        env = AlfworldAgentFlow(prompt_style=style, workers=1, max_open_games=1, engine_timeout=120).make_env()
        observation, prompts, done = await env.reset(**task.metadata, raw_prompt=task.messages), [], False
        while not done and len(prompts) < 50:
            prompts.append(observation.messages)
            observation, reward, done, _ = await env.step(Action(reply(observation.messages), []))
        await env.close()
        return prompts, reward

    return asyncio.run(play())
