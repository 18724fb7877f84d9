"""The flow that gives each question the retriever of its own corpus."""

from pathlib import Path
from typing import Any

from agent_r1 import AgentEnv, AgentEnvLoop, AgentFlowOutput, register_flow
from agent_r1.processes.concurrency import call
from recipes.hotpotqa.env.compact_env import CompactSearchEnv
from recipes.hotpotqa.env.loading import shared_retriever
from recipes.hotpotqa.env.retriever import Retriever
from recipes.hotpotqa.env.search_env import Limits, SearchEnv
from recipes.hotpotqa.layout import Dataset, dataset_of, validated_on


@register_flow("hotpotqa_agent")
class HotpotQAAgentFlow(AgentEnvLoop):
    def __init__(
        self,
        data_dir: str,
        cross_eval: list[str],
        embedding_model_name: str | None,
        embedding_device: str,
        top_k: int,
        **env_args: Any,
    ) -> None:
        super().__init__(CompactSearchEnv if env_args.get("prompt_style") == "compact" else SearchEnv, **env_args)
        self._data_dir = Path(data_dir).expanduser().absolute()
        self._expected = validated_on(cross_eval) if cross_eval else []
        self._retrieval = (embedding_model_name, embedding_device, top_k)
        self._limits = Limits()

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        steps = self.config.actor_rollout_ref.rollout.agent.max_steps
        self._limits = Limits(steps, self.config.data.max_prompt_length, self.tokenizer)
        # In a thread: should this corpus not be loaded yet, sampling goes on meanwhile.
        await call(self._retriever, dataset_of(row.get("data_source")))
        return await super().run(sampling_params, **row)

    def make_env(self, **row: Any) -> AgentEnv:
        """Make the environment with its question's retriever, loading the corpora if need be.

        A run calls this once before it loads the model, so that is when missing or mismatched data shows.
        """
        for dataset in self._expected:
            self._retriever(dataset)
        own = {"retriever": self._retriever(dataset_of(row.get("data_source"))), "limits": self._limits}
        return super().make_env(env_kwargs={**(row.get("env_kwargs") or {}), **own})

    def _retriever(self, dataset: Dataset) -> Retriever:
        return shared_retriever(dataset, self._data_dir, *self._retrieval)
