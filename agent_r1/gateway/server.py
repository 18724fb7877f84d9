"""The gateway's HTTP server, which listens on loopback."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from aiohttp import web

from agent_r1.errors import ConfigError
from agent_r1.gateway import messages, responses
from agent_r1.gateway.reply import event_stream
from agent_r1.gateway.request import Refusal, read_body
from agent_r1.gateway.responders import OtherModel, OwnModel
from agent_r1.gateway.routing import CALLER_HEADER, HOST, SHARED_URL, clients_routed, url_is_in_environment
from agent_r1.gateway.session import Session
from agent_r1.services.http import allow_many_connections

MAX_BODY_BYTES = 16 * 2**20
BACKLOG = 4096
DIALECTS = {"chat/completions": None, "responses": responses, "messages": messages, "v1/messages": messages}
"""The module that translates each route's API. Anthropic's SDK adds /v1 to a base URL that may have it already."""


class Gateway:
    prefix = r"/{token}/{lane:\d{1,6}}"

    def __init__(self, fetches_images: bool = False) -> None:
        self._fetches_images = fetches_images
        self.url = ""
        self._sessions: dict[str, Session] = {}

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator["Gateway"]:
        allow_many_connections()
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        for route, dialect in DIALECTS.items():
            app.router.add_post(f"{self.prefix}/v1/{route}", partial(self._complete, dialect))
        app.router.add_get(f"{self.prefix}/v1/models", self._list_models)
        # A client that hangs up cancels its handler, and so its sampling.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, port, backlog=BACKLOG).start()
            self.url = f"http://{HOST}:{runner.addresses[0][1]}"
            with clients_routed():
                yield self
        finally:
            await runner.cleanup()

    @contextmanager
    def session(self, model: str, responder: Callable[[str], OwnModel | OtherModel]) -> Iterator[Session]:
        session = Session(self.url, model, responder, self._fetches_images)
        self._sessions[session.token] = session
        try:
            yield session
        finally:
            del self._sessions[session.token]
            session.close()

    def find(self, request: web.Request, fields: dict[str, Any]) -> tuple[Session, int]:
        session, lane = self._sessions.get(request.match_info["token"]), int(request.match_info["lane"])
        if session is None or lane >= len(session.lanes):
            message = "This URL belongs to no running episode. Build the client from each episode's config.base_url."
            raise Refusal(message, code="episode_not_found", status=404)
        caller = request.headers.get(CALLER_HEADER)
        if caller != session.token if caller else url_is_in_environment() and len(self._sessions) > 1:
            for each in filter(None, (session, self._sessions.get(caller or ""))):
                each.failure = ConfigError(SHARED_URL)
            raise Refusal(SHARED_URL, code="shared_url")
        return session, lane

    async def _list_models(self, request: web.Request) -> web.Response:
        model = {"id": self.find(request, {})[0].model, "object": "model", "created": 0, "owned_by": "agent_r1"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, dialect: ModuleType | None, request: web.Request) -> web.Response:
        session, _ = self.find(request, {})
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        body, is_retry = await request.read(), request.headers.get("x-stainless-retry-count", "0") != "0"
        try:
            session, lane = self.find(request, fields := read_body(body))
            chat = _translated(dialect, fields, session) if dialect else fields
            call, whole = await session.complete(lane, chat, hash(body), is_retry)
        except Refusal as refusal:
            session.note(refusal)
            raise
        whole = dialect.from_chat(whole, fields, session.memory) if dialect else whole
        if fields.get("stream"):
            response = web.Response(text=_stream(dialect, whole, fields), content_type="text/event-stream")
        else:
            response = web.Response(text=json.dumps(whole), content_type="application/json")
        # Before the write, since the flow may end as soon as it has the reply.
        call.delivered = True
        try:
            await response.prepare(request)
            await response.write_eof()
        except ConnectionError:
            call.delivered = False
        return response


def _translated(dialect: ModuleType, fields: dict[str, Any], session: Session) -> dict[str, Any]:
    try:
        return dialect.to_chat(fields, session.memory)
    except (KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"The request lacks a field, or has one of the wrong kind: {error!r:.100}.") from None


def _stream(dialect: ModuleType | None, whole: dict[str, Any], fields: dict[str, Any]) -> str:
    if dialect is None:
        return event_stream(whole, bool(fields.get("stream_options", {}).get("include_usage")))
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in dialect.events(whole))


@web.middleware
async def _errors_as_json(request: web.Request, handler: Any) -> Any:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"A request may hold at most {MAX_BODY_BYTES} bytes.", code="request_too_large", status=413)
    except web.HTTPException as error:
        refusal = Refusal(
            "The gateway serves only POST /chat/completions, /responses and /messages.", status=error.status
        )
    body = messages.error(refusal) if "/v1/messages" in request.path else refusal.body
    return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})
