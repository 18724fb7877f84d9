"""A model behind someone else's OpenAI-compatible endpoint."""

import os
from collections.abc import Mapping
from typing import Any

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.config.urls import is_base_url
from agent_r1.errors import ConfigError

RETRIES = 4
TIMEOUT_SECONDS = 600


class RequestRejected(Exception):
    """Raised when the endpoint is up, but refuses this request."""

    def __init__(self, message: str, code: str | None) -> None:
        super().__init__(message)
        self.code = code


class Endpoint:
    """A model behind OpenAI's API. The key is read from the environment, and goes only into the request's header."""

    def __init__(self, base_url: str, model: str, api_key_env: str) -> None:
        if not is_base_url(base_url):
            raise ConfigError(
                f"An endpoint's base URL looks like https://host/v1. Put its key in ${api_key_env}, not in the URL."
            )
        self.base_url, self.model, self._api_key_env = base_url, model, api_key_env
        self._client: Any = None

    async def complete(self, fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Request a chat completion, and return its first choice and usage. The SDK retries time-outs, 429 and 5xx."""
        import openai

        key = os.environ.get(self._api_key_env, "").strip()
        self._client = self._client or openai.AsyncOpenAI(
            base_url=self.base_url, api_key=key or "none", max_retries=RETRIES, timeout=TIMEOUT_SECONDS
        )

        def about(said: object) -> str:
            # Some servers quote the key that they were sent.
            return f"{self.base_url}: {(str(said).replace(key, '<key>') if key else str(said)):.500}"

        try:
            body = await self._client.post("/chat/completions", body={**fields, "model": self.model}, cast_to=object)
        except openai.APIError as error:
            message = about(error.message)
            if isinstance(error, openai.BadRequestError):
                raise RequestRejected(message, error.code) from None
            denied = isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError)
            raise ConnectionError(message + (f" Set ${self._api_key_env} to a valid key." if denied else "")) from None
        match body:
            case {"choices": [{"message": dict()} as choice, *_]}:
                return {"finish_reason": "stop"} | choice, body.get("usage")
        raise ConnectionError(about(f"the answer is no chat completion, but {body!r}"))

    async def close(self) -> None:
        if self._client:
            await self._client.close()
        self._client = None


def request_settings(params: SamplingParams) -> dict[str, Any]:
    """The sampling parameters that differ from the API's defaults, since endpoints differ in what they accept."""
    settings = {"temperature": params.temperature, "top_p": params.top_p, "top_k": max(params.top_k, 0)}
    defaults = {"temperature": 1, "top_p": 1, "top_k": 0}
    return {name: each for name, each in settings.items() if each != defaults[name]}
