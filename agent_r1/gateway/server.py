"""The gateway's HTTP side, on loopback."""

import json
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web

from agent_r1.gateway.request import Refusal
from agent_r1.gateway.responders import OtherModel, OwnModel
from agent_r1.gateway.session import Session
from agent_r1.services.http import allow_many_connections

HOST = "127.0.0.1"
MAX_BODY_BYTES = 16 * 2**20
BACKLOG = 4096
PREFIX = r"/{token}/{lane:\d{1,6}}/v1"


class Gateway:
    def __init__(self) -> None:
        self.url = ""
        self._sessions: dict[str, Session] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["Gateway"]:
        _prepare_process()
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.router.add_post(f"{PREFIX}/chat/completions", self._complete)
        app.router.add_get(f"{PREFIX}/models", self._list_models)
        # A client that hangs up cancels its handler, and so its sampling.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, 0, backlog=BACKLOG).start()
            self.url = f"http://{HOST}:{runner.addresses[0][1]}"
            yield self
        finally:
            await runner.cleanup()

    @contextmanager
    def session(self, model: str, responder: Callable[[str], OwnModel | OtherModel]) -> Iterator[Session]:
        session = Session(self.url, model, responder)
        self._sessions[session.token] = session
        try:
            yield session
        finally:
            del self._sessions[session.token]
            session.close()

    def _find(self, request: web.Request) -> tuple[Session, int]:
        session, lane = self._sessions.get(request.match_info["token"]), int(request.match_info["lane"])
        if session is None or lane >= len(session.lanes):
            message = "This URL belongs to no running episode. Build the client from each episode's config.base_url."
            raise Refusal(message, code="episode_not_found", status=404)
        return session, lane

    async def _list_models(self, request: web.Request) -> web.Response:
        model = {"id": self._find(request)[0].model, "object": "model", "created": 0, "owned_by": "agent_r1"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        self._find(request)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        body = await request.read()
        session, lane = self._find(request)
        call, reply = await session.complete(lane, body, request.headers.get("x-stainless-retry-count", "0") != "0")
        if isinstance(reply, str):
            response = web.Response(text=reply, content_type="text/event-stream")
        else:
            response = web.Response(text=json.dumps(reply), content_type="application/json")
        # Before the write, since the flow may end as soon as it has the reply.
        call.delivered = True
        try:
            await response.prepare(request)
            await response.write_eof()
        except ConnectionError:
            call.delivered = False
        return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Any) -> Any:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"A request may hold at most {MAX_BODY_BYTES} bytes.", code="request_too_large", status=413)
    except web.HTTPException as error:
        refusal = Refusal("The gateway serves only POST <base_url>/chat/completions.", status=error.status)
    return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})


def _prepare_process() -> None:
    allow_many_connections()
    # Users' clients would send their calls to a configured proxy.
    direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if direct != "*" and HOST not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{HOST}".lstrip(",")
