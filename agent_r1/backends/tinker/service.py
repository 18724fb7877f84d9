"""A session on the service, and waiting for its answers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import tinker

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, RunError, suggest
from agent_r1.processes.concurrency import in_thread

T = TypeVar("T")
HANDSHAKE_SECONDS = 60.0
CLOSING_SECONDS = 10.0
TO_RESUME = "Once the cause is fixed, run the same command again: it resumes from the last checkpoint."
TO_CONNECT = "Check TINKER_API_KEY, your connection, and tinker.base_url or TINKER_BASE_URL if you set one."


@dataclass(frozen=True)
class Service:
    client: tinker.ServiceClient
    rest: tinker.RestClient
    timeout: float
    """The seconds to wait for an answer. The SDK itself would poll a service that has gone away for ever."""

    def wait(self, doing: str, answer: tinker.APIFuture[T], remedy: str = TO_RESUME) -> T:
        with failures_explained(doing, f"tinker.timeout={self.timeout:g} s", remedy):
            return answer.result(self.timeout)

    async def wait_async(self, doing: str, answer: tinker.APIFuture[T]) -> T:
        with failures_explained(doing, f"tinker.timeout={self.timeout:g} s", TO_RESUME):
            return await answer.result_async(self.timeout)


@contextmanager
def failures_explained(doing: str, limit: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise RunError(f"Tinker gave no answer within {limit} while {doing}. {remedy}") from error
    # Besides its own errors, the SDK reports the service's as ValueError, RuntimeError and more.
    except Exception as error:
        raise RunError(f"Tinker failed while {doing}: {error}\n{remedy}") from error


@contextmanager
def session(config: Config, context_length: int | None, notify: Callable[[str], None]) -> Iterator[Service]:
    os.environ.setdefault("TINKER_TELEMETRY", "0")
    # Read here: left to the SDK, a second run in this process would reuse the first one's address and key.
    url, key = config.tinker.base_url or os.environ.get("TINKER_BASE_URL"), os.environ["TINKER_API_KEY"]
    timeout = config.tinker.timeout
    patience = min(timeout, HANDSHAKE_SECONDS)
    # In threads, since these calls of the SDK block through minutes of retries.
    with failures_explained("connecting", f"{patience:g} s", TO_CONNECT):
        rest = in_thread(lambda: tinker.RestClient(base_url=url, api_key=key)).result(patience)
        models = rest.get_server_capabilities().result(patience).supported_models
    _check_model(config, context_length, models)
    client = tinker.ServiceClient(base_url=url, api_key=key)
    with failures_explained("opening a session", f"{patience:g} s", TO_CONNECT):
        in_thread(lambda: client.holder).result(patience)
    status: Literal["success", "errored", "interrupted"] = "errored"
    try:
        yield Service(client, rest, timeout)
        status = "success"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        try:
            client.close(status).result(min(timeout, CLOSING_SECONDS))
        except (tinker.TinkerError, TimeoutError) as error:
            notify(f"The Tinker session could not be closed: {error!r}")


def _check_model(config: Config, context_length: int | None, models: list[tinker.types.SupportedModel]) -> None:
    name = config.actor_rollout_ref.model.path
    offered = {
        model.model_name: model.max_context_length
        for model in models
        if model.model_name and False not in (model.trainable, model.sampleable)
    }
    if name not in offered:
        raise ConfigError(f"actor_rollout_ref.model.path: Tinker does not train '{name}'. {suggest(name, offered)}")
    # The reference scores a sequence by sampling one more token after it.
    needed = config.data.longest_row(context_length) + config.needs_reference
    if (limit := offered[name]) and needed > limit:
        raise ConfigError(
            f"Tinker gives {name} a context of {limit} tokens, but this run may need {needed}. "
            "Lower data.max_prompt_length or data.max_response_length."
        )
