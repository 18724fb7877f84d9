"""The one way out of a sandbox: a server on its loopback that passes requests on to its episode's gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import ClientResponse, ClientSession, ClientTimeout, web

from agent_r1.processes.concurrency import call
from agent_r1.processes.sandbox.sandbox import Sandbox

MAX_BODY_BYTES = 16 * 2**20
HEADERS = ("content-type", "x-stainless-retry-count", "x-should-retry")


@asynccontextmanager
async def relayed(sandbox: Sandbox, base_url: str) -> AsyncIterator[str]:
    """Serve `base_url`, and nothing beside or above it, inside the sandbox. Gives the URL that it has there."""

    async def pass_on(request: web.Request) -> web.Response:
        url, headers = f"{base_url}/{request.match_info['route']}", _kept(request)
        async with client.request(request.method, url, data=await request.read(), headers=headers) as answer:
            return web.Response(status=answer.status, body=await answer.read(), headers=_kept(answer))

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/v1/{route:[a-z0-9_/]+}", pass_on)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    with await call(sandbox._listen) as listening:
        async with ClientSession(timeout=ClientTimeout()) as client:
            await runner.setup()
            try:
                await web.SockSite(runner, listening).start()
                yield f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
            finally:
                await runner.cleanup()


def _kept(message: web.Request | ClientResponse) -> dict[str, str]:
    return {name: message.headers[name] for name in HEADERS if name in message.headers}
