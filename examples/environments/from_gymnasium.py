"""FrozenLake, played in words. Needs `pip install gymnasium`."""

from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from agent_r1 import Action, AgentEnv, Observation, train

MOVES = ("left", "down", "right", "up")
TASKS = [{"seed": seed} for seed in range(200)]


class FrozenLake(AgentEnv):
    def reset(self, seed: int, **row: Any) -> Observation:
        self._map = generate_random_map(3, seed=seed)
        self._game = gymnasium.make("FrozenLake-v1", desc=self._map, is_slippery=False)
        self._place, _ = self._game.reset(seed=seed)
        return self._view()

    def step(self, action: Action) -> tuple[Observation, float, bool, dict[str, Any]]:
        named = [number for number, move in enumerate(MOVES) if move in action.text.lower()]
        if len(named) != 1:
            return self._view(), 0.0, False, {}
        self._place, reward, ended, cut_short, _ = self._game.step(named[0])
        return self._view(), float(reward), ended or cut_short, {}

    def _view(self) -> Observation:
        row, column = divmod(self._place, len(self._map))
        lake = "\n".join(self._map)
        return Observation(
            text=f"{lake}\nYou are in row {row + 1}, column {column + 1}. Reach G and avoid H. Say {', '.join(MOVES)}."
        )


def main(settings: dict[str, Any]) -> Path:
    return train({"algorithm": "gigpo", **settings}, tasks=TASKS, flow=FrozenLake)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 4, "max_response_length": 8}, "trainer.total_training_steps": 20})
