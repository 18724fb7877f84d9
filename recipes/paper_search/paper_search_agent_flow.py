"""The flow that runs a query against the paper service and the selector."""

from typing import Any

from agent_r1 import AgentEnv, AgentEnvLoop, AgentFlowOutput, Message, register_flow
from agent_r1.chat.hermes import describe_tools
from recipes.paper_search.env.compact_env import CompactPaperSearchEnv
from recipes.paper_search.env.search_env import PaperSearchEnv
from recipes.paper_search.runtime import connect
from recipes.paper_search.settings import Settings

ON_POOL = "on_pool"
"""A task's column that may hold a function, which is given the pool of an episode that has ended well."""
TEMPLATE_TOKENS = 128


@register_flow("paper_search_agent")
class PaperSearchAgentFlow(AgentEnvLoop):
    def __init__(self, **settings: Any) -> None:
        self._settings = Settings.checked(settings)
        env_class = CompactPaperSearchEnv if self._settings.prompt_style == "compact" else PaperSearchEnv
        super().__init__(env_class, settings=self._settings, fits=self._fits)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        output = await super().run(sampling_params, **row)
        if callable(on_pool := row.get(ON_POOL)):
            assert isinstance(self._env, PaperSearchEnv)
            on_pool(self._env.pool)
        return output

    def make_env(self, **row: Any) -> AgentEnv:
        """Make the environment, after starting or checking the services. A run calls this before it loads the model."""
        connect(self._settings)
        self._env = super().make_env(**row)
        return self._env

    def _fits(self, messages: list[Message], tools: list[dict[str, Any]]) -> bool:
        text = "\n".join([describe_tools(tools), *(message["content"] for message in messages)])
        # An endpoint has no tokenizer here, and a token of English has more than three characters.
        tokens = len(self.tokenizer.encode(text, verbose=False)) if self.tokenizer else len(text) // 3
        return tokens + TEMPLATE_TOKENS <= self.config.data.max_prompt_length
