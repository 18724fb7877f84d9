"""The tool with which a model checks its GSM8K answer."""

from typing import Any

from agent_r1 import BaseTool, ToolError, ToolResponse, ToolResult, register_tool
from recipes.gsm8k.reward_fn import compute_score, final_number, in_digits


@register_tool("calc_gsm8k_reward")
class CalcGsm8kReward(BaseTool):
    """It earns no reward, and gives no verdict in validation, where guessing against it would pass for skill."""

    name = "calc_gsm8k_reward"
    description = "Check an answer: 1.0 if it is right, 0.0 if it is wrong."
    parameters = {
        "type": "object",
        "properties": {"answer": {"type": ["string", "number"], "description": "The number to check."}},
        "required": ["answer"],
    }

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        row = kwargs["row"]
        number = final_number(in_digits(args["answer"]))
        if number is None:
            raise ToolError("the answer holds no number.")
        if row["is_validation"]:
            return ToolResponse(f"Parsed answer: {number}. It cannot be checked now; give your final answer."), None, {}
        score = compute_score(row["data_source"], f"{number:f}", row["reward_model"]["ground_truth"])
        return ToolResponse(f"Parsed answer: {number}. Score: {score}."), None, {}
