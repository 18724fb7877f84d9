"""The tool through which a model acts in the shop."""

from typing import Any

from agent_r1 import BaseTool, ToolResponse, ToolResult
from agent_r1.services.http import ServiceClient, ServiceError
from recipes.webshop.env.fields import text
from recipes.webshop.env.state import MAX_ACTION_CHARACTERS
from recipes.webshop.prompts import REFUSALS, Turn


class ShopStep(BaseTool):
    """One per episode, holding its state. The server holds none, so a call that broke off is safe to send again."""

    name = "env_step"
    description = "Carry out one command: search[words] or click[label]."
    parameters = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}

    def __init__(self, client: ServiceClient) -> None:
        self._client = client
        self.history: list[Turn] = []
        self.refused = 0

    async def enter(self, goal_index: int) -> None:
        self._goal_index = goal_index
        await self._ask("reset")

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        """The response is empty unless the shop refused the command: the next prompt shows the page."""
        command = text(" ".join(args["command"].split())[:MAX_ACTION_CHARACTERS], "command")
        self.history.append(Turn(self.page, command))
        await self._ask("step", env_state=self._state, action=command)
        refusal = self.info.get("error")
        self.refused += bool(refusal)
        return ToolResponse(REFUSALS.get(refusal, f"Error: {refusal}.") if refusal else ""), None, {}

    async def _ask(self, route: str, **body: Any) -> None:
        reply = await self._client.post(route, {"goal_index": self._goal_index, **body}, repeatable=True)
        try:
            self.page, self._state, self.info = reply["observation"], reply["env_state"], reply["info"]
            self.actions: list[str] = self.info["available_actions"]
            self.bought = route == "step" and bool(reply["done"])
            self.task_score = float(self.info["task_score"]) if self.bought else 0.0
        except (KeyError, TypeError, ValueError) as error:
            raise ServiceError(
                f"{self._client.url} did not answer /{route} as WebShop does ({error!r}). Check recipe.env_url."
            ) from error
