"""An environment on an OpenEnv server. Needs `pip install openenv`, and openenv_server.py running."""

from pathlib import Path
from typing import Any

from openenv.core import GenericEnvClient

from agent_r1 import Action, AgentEnv, Observation, train

TASKS = [{"seed": seed} for seed in range(200)]


class OpenEnv(AgentEnv):
    """Each server names the fields of its actions and observations. This one's are both `message`."""

    def __init__(self, url: str = "http://127.0.0.1:8743") -> None:
        self._client, self._messages = GenericEnvClient(base_url=url), []

    async def reset(self, seed: int, **row: Any) -> Observation:
        return self._shown(await self._client.reset(seed=seed))

    async def step(self, action: Action) -> tuple[Observation, float, bool, dict[str, Any]]:
        self._messages.append({"role": "assistant", "content": action.text})
        result = await self._client.step({"message": action.text})
        return self._shown(result), result.reward or 0.0, result.done, {}

    async def close(self) -> None:
        await self._client.close()

    def _shown(self, result: Any) -> Observation:
        self._messages.append({"role": "user", "content": result.observation["message"]})
        return Observation(messages=list(self._messages))


def main(settings: dict[str, Any]) -> Path:
    return train({"agent.max_steps": 4, **settings}, tasks=TASKS, flow=OpenEnv)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 4, "max_response_length": 8}, "trainer.total_training_steps": 20})
