"""The two modes: the whole expression in one reply, or a move per step."""

from agent_r1 import AgentEnvLoop, SingleStepAgentFlow, register_flow
from recipes.countdown.env.stepwise import StepwiseCountdown
from recipes.countdown.puzzles import MAX_NUMBERS

register_flow("countdown")(SingleStepAgentFlow)


@register_flow("countdown_stepwise")
class StepwiseCountdownFlow(AgentEnvLoop):
    def __init__(self, prompt_style: str) -> None:
        super().__init__(StepwiseCountdown, max_steps=MAX_NUMBERS - 1, prompt_style=prompt_style)
