"""An OpenEnv server for from_openenv.py to play: `python openenv_server.py [PORT]`."""

import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    message: str


class Hint(Observation):
    message: str


class GuessTheDigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Hint:
        self._secret = str((seed or 0) % 9 + 1)
        return Hint(message="Guess my digit.")

    def step(self, action: Say, timeout_s: float | None = None, **kwargs: Any) -> Hint:
        guess = next((char for char in action.message if char in "123456789"), "0")
        won = guess == self._secret
        return Hint(message="Higher." if guess < self._secret else "Lower.", reward=float(won), done=won)


if __name__ == "__main__":
    app = create_fastapi_app(GuessTheDigit, Say, Hint, max_concurrent_envs=512)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8743, log_level="warning")
