"""One episode at the gateway: its URLs, and the calls that were made to them."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agent_r1.content import marked, shows_images
from agent_r1.flow.base import PromptTooLongError
from agent_r1.gateway import reply
from agent_r1.gateway.request import ChatRequest, Json, Refusal, parse
from agent_r1.gateway.responders import Answer, OtherModel, OwnModel
from agent_r1.gateway.structured import MisfitError
from agent_r1.images import ImageError, read_image
from agent_r1.processes.concurrency import being_cancelled
from agent_r1.services.endpoint import RequestRejected

MAX_CALLS = 2000
PROMPT_TOO_LONG = "context_length_exceeded"
TOO_MANY_CALLS = "too_many_calls"


@dataclass
class Call:
    id: str
    body_hash: int
    number: int
    """The call's position among all the calls of the episode."""
    answer: Answer | None = None
    delivered: bool = False
    retried: bool = False


@dataclass
class Lane:
    """The calls to one URL, in the order in which they arrived."""

    name: str
    calls: list[Call] = field(default_factory=list)


class Session:
    def __init__(
        self,
        gateway_url: str,
        model: str,
        responder: Callable[[str], OwnModel | OtherModel],
        fetches_images: bool = False,
    ) -> None:
        self._fetches_images = fetches_images
        self.token = secrets.token_hex(16)
        self.model = model
        self.lanes: list[Lane] = []
        self.refusals: list[Refusal] = []
        self.failure: Exception | None = None
        """The first error raised while answering a call. It fails the episode even if the flow carries on."""
        self.mistake: PromptTooLongError | MisfitError | None = None
        """What was wrong with the latest call, if the policy is to blame."""
        self.memory: dict[str, Any] = {}
        """Earlier responses and threads by id, to which later Responses or Messages requests may refer."""
        self._url = f"{gateway_url}/{self.token}"
        self._responder = responder
        self._answering: set[asyncio.Task[Answer]] = set()

    def url_for(self, name: str) -> str:
        """Open a new lane with this name, and return its base URL. It is thread-safe."""
        lane = Lane(name)
        self.lanes.append(lane)
        return f"{self._url}/{next(at for at, each in enumerate(self.lanes) if each is lane)}/v1"

    async def complete(self, number: int, fields: dict[str, Any], body_hash: int, is_retry: bool) -> tuple[Call, Json]:
        """Answer a request on the lane `number`, and return the recorded call and its chat completion."""
        self.mistake = None
        lane = self.lanes[number]
        request, fields = await self._parsed(fields)
        if (made := sum(len(each.calls) for each in self.lanes)) >= MAX_CALLS:
            raise Refusal(f"An episode may make at most {MAX_CALLS} calls.", code=TOO_MANY_CALLS)
        call = Call(f"chatcmpl-{secrets.token_hex(12)}", body_hash, made)
        if is_retry:
            _mark_retried(lane, call.body_hash)
        lane.calls.append(call)
        call.answer = await self._guarded(
            asyncio.create_task(self._responder(lane.name).answer(request, fields, number))
        )
        call.answer.step.id, call.answer.step.anchor = call.id, request.anchor
        self.mistake = MisfitError(call.answer.misfit) if call.answer.misfit else None
        return call, reply.completion(call.id, self.model, call.answer.choice, call.answer.usage)

    async def _parsed(self, fields: dict[str, Any]) -> tuple[ChatRequest, dict[str, Any]]:
        if not shows_images(fields.get("messages")):
            return parse(fields)
        try:
            # A client names no file of this machine.
            read = partial(read_image, folder=None, may_fetch=self._fetches_images)
            messages, images = await asyncio.to_thread(marked, fields["messages"], read)
        except ImageError as error:
            raise Refusal(f"In the messages, {error}", "messages", "invalid_image") from None
        request, fields = parse(fields | {"messages": messages})
        request._images = images
        return request, fields

    def note(self, refusal: Refusal) -> None:
        self.refusals.append(refusal)
        if refusal.body["error"]["code"] in (PROMPT_TOO_LONG, TOO_MANY_CALLS):
            self.mistake = PromptTooLongError(str(refusal))

    async def _guarded(self, task: asyncio.Task[Answer]) -> Answer:
        self._answering.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if being_cancelled():
                raise
            raise Refusal("The episode has ended.", code="episode_not_found", status=404) from None
        except PromptTooLongError as error:
            raise Refusal(str(error), "messages", PROMPT_TOO_LONG) from error
        except ImageError as error:
            self.failure = self.failure or error
            raise Refusal(f"In the messages, {error}", "messages", "invalid_image") from error
        except RequestRejected as error:
            raise Refusal(str(error), code=error.code) from error
        except Refusal:
            raise
        except Exception as error:
            self.failure = self.failure or error
            raise Refusal(f"{type(error).__name__}: {error}", status=500) from error
        finally:
            self._answering.discard(task)

    def close(self) -> None:
        for task in self._answering:
            task.cancel()


def _mark_retried(lane: Lane, body_hash: int) -> None:
    """Mark the earlier call that a retry repeats, preferring one that is known to be lost.

    A client that asks again did not get the reply, even if it was sent.
    """
    earlier = [call for call in lane.calls if call.body_hash == body_hash and not call.retried]
    if earlier:
        next((call for call in earlier if not call.delivered), earlier[-1]).retried = True
