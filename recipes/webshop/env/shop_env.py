"""A visit to the shop as an environment."""

import math
from dataclasses import replace
from typing import Any

from agent_r1 import Action, CommandEnv, Observation, Transition, read_reply
from agent_r1.chat.hermes import write_call
from agent_r1.errors import ConfigError, DataError
from agent_r1.services.http import ServiceClient
from recipes.webshop.compact import Transcript
from recipes.webshop.env.shop import parse_action
from recipes.webshop.env.tool import ShopStep
from recipes.webshop.prompts import step_prompt
from recipes.webshop.reward_fn import compute_score

REWARDED_METRIC = {"success": "acc", "task_score": "task_score"}


class ShopEnv(CommandEnv):
    """A WebShop environment in which each step has a fresh prompt."""

    def __init__(
        self,
        client: ServiceClient,
        prompt_style: str,
        reward: str,
        success_reward: float,
        invalid_tool_call_penalty: float,
    ) -> None:
        if not (0 < success_reward < math.inf and 0 <= invalid_tool_call_penalty < math.inf):
            raise ConfigError(
                "recipe.success_reward must be positive, and recipe.invalid_tool_call_penalty, which is subtracted, "
                "0 or more."
            )
        self._shop = ShopStep(client)
        super().__init__(self._shop)
        self._style, self._rewarded = prompt_style, REWARDED_METRIC[reward]
        self._scale, self._penalty = success_reward, invalid_tool_call_penalty

    async def reset(self, **row: Any) -> Observation:
        await super().reset(**row)
        index, asin = row["extra_info"]["goal_index"], row["extra_info"].get("asin")
        await self._shop.enter(index)
        if asin and asin != self._shop.info["asin"]:
            raise DataError(
                f"Goal {index} is for {asin} in the task file, but for {self._shop.info['asin']} in the shop. "
                "Use the task files that were made with the shop's goals.json."
            )
        self._instruction = self._shop.info["instruction"]
        return self._observe("")

    async def step(self, action: Action) -> Transition:
        commands_before = len(self._shop.history)
        notice = await self.run_command(action)
        penalty = self._penalty if len(self._shop.history) == commands_before else 0.0
        scores = compute_score(self.task_row["data_source"], action.text, None, {"task_score": self._shop.task_score})
        info = (
            self.tool_metrics | scores | {"purchases": int(self._shop.bought), "refused_commands": self._shop.refused}
        )
        if self.task_row.get("is_demonstration") and self._rewarded != "acc":
            # Where a partial match is paid, it is worth demonstrating too.
            del info["acc"]
        return self._observe(notice), self._scale * scores[self._rewarded] - penalty, self._shop.bought, info

    def _observe(self, notice: str) -> Observation:
        shop = self._shop
        messages = step_prompt(
            self._style, self._instruction, shop.history, notice, shop.page, shop.actions, self.write_call
        )
        return Observation(messages=messages, anchor=shop.page)


class CompactShopEnv(ShopEnv):
    """A WebShop environment in which each prompt extends the last. A reply is the command itself, or a call."""

    async def reset(self, **row: Any) -> Observation:
        self.tool_schemas = None
        self._reply: str | None = None
        return await super().reset(**row)

    async def step(self, action: Action) -> Transition:
        self._reply, reply = action.text, read_reply(action.text)
        if not reply.calls and parse_action(command := self._transcript.command(reply.content)):
            action = replace(action, text=write_call(self._shop.name, {"command": command}))
        return await super().step(action)

    def _observe(self, notice: str) -> Observation:
        if self._reply is None:
            self._transcript = Transcript(self._instruction)
        else:
            self._transcript.add(self._reply, self._shop.page, is_refused=bool(notice))
        return Observation(messages=self._transcript.messages, anchor=self._shop.page)
