"""A client for services that take and give JSON."""

import asyncio
import json
import resource
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential

from agent_r1.config.secrets import hide_known
from agent_r1.errors import RunError

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 0.5
LONGEST_BACK_OFF_SECONDS = 30
LONGEST_RETRY_AFTER_SECONDS = 300
CONNECT_SECONDS = 5
MAX_REPLY_BYTES = 2**26
MAX_REFUSAL_BYTES = 2**16
TOO_MANY_REQUESTS = 429
OPEN_FILES = 65536

_last_request: dict[str, float] = {}
"""The time of the last request to each URL, so that a service's clients share its rate limit across threads."""
_taking_turn = threading.Lock()


def allow_many_connections() -> None:
    # Each episode in flight holds one or two, and the usual limit is 1,024 or less.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class ServiceError(RunError):
    """A service cannot be reached, or gives no usable reply. `status` is the reply's, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Interrupted(ServiceError):
    """A failed call that may succeed if it is repeated, but on which the service may already have acted."""

    retry_after = 0.0


class _NotDelivered(_Interrupted):
    """A failed call on which the service has not acted, so that it is safe to repeat."""


@dataclass(frozen=True)
class ServiceClient:
    """A client for a service that takes and gives JSON.

    Each call has its own connection: when a kept one breaks, nobody can tell whether the call arrived.
    """

    url: str
    timeout: float = 60.0
    """Seconds for each attempt."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    attempts: int = ATTEMPTS
    check_alive: Callable[[], None] = field(default=lambda: None, repr=False, compare=False)
    """A function that raises if the service is known to be gone, so that nobody waits for it."""
    requests_per_second: float | None = None
    """The rate limit for this URL, shared within the process. Every attempt counts."""

    async def post(self, route: str, body: Any, *, repeatable: bool = False) -> Any:
        """POST a JSON body, and return the reply's JSON.

        Unless the call is `repeatable`, it is sent again only if it surely had no effect.
        """
        worth_repeating = _Interrupted if repeatable else _NotDelivered
        return self._parsed(route, await self._call("POST", route, worth_repeating, json=body))

    async def command(self, route: str, body: Any) -> None:
        """A POST whose reply need not be JSON."""
        await self._call("POST", route, _NotDelivered, json=body)

    async def get(self, route: str, params: Mapping[str, str | int] | None = None) -> Any:
        """GET a route, and return the reply's JSON."""
        return self._parsed(route, await self._call("GET", route, _Interrupted, params=params))

    async def check(self, route: str) -> None:
        """Raises unless the service answers with success. The reply may be empty, as that of vLLM's /health is."""
        if reply := await self._call("GET", route, _Interrupted):
            self._parsed(route, reply)

    def _address(self, route: str) -> str:
        return f"{self.url.rstrip('/')}/{route.lstrip('/')}"

    def _parsed(self, route: str, reply: bytes) -> Any:
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise ServiceError(
                f"{self._address(route)} gave {reply!r:.80}, which is not JSON. Check the URL."
            ) from None

    async def _call(self, method: str, route: str, worth_repeating: type[_Interrupted], **content: Any) -> bytes:
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, worth_repeating)),
            stop=stop_after_attempt(self.attempts),
            wait=_wait,
            before_sleep=lambda state: self.check_alive(),
            reraise=True,
        )
        try:
            return await retrying(self._attempt, method, self._address(route), content)
        except _Interrupted as error:
            self.check_alive()
            raise ServiceError(str(error), error.status) from error.__cause__

    async def _wait_for_turn(self) -> None:
        # Turns are not booked ahead: after a stall of the event loop, they would all come at once.
        while self.requests_per_second:
            with _taking_turn:
                now = time.monotonic()
                early = _last_request.get(self.url, float("-inf")) + 1 / self.requests_per_second - now
                if early <= 0:
                    _last_request[self.url] = now
                    return
            await asyncio.sleep(early)

    async def _attempt(self, method: str, address: str, content: dict[str, Any]) -> bytes:
        # Imported here, as it takes longer than all else that `import agent_r1` loads.
        import aiohttp

        await self._wait_for_turn()
        limits = aiohttp.ClientTimeout(total=self.timeout, sock_connect=CONNECT_SECONDS)
        request = aiohttp.request(
            method, address, headers=dict(self.headers), timeout=limits, allow_redirects=False, **content
        )
        received = bytearray()
        try:
            async with request as reply:
                async for chunk in reply.content.iter_any():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise ServiceError(f"{address} gave over {MAX_REPLY_BYTES // 2**20} MiB. Make it send less.")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _NotDelivered(f"Cannot reach {address} ({error}). Start the service, or check its URL.") from error
        except TimeoutError as error:
            raise _Interrupted(f"{address} gave no reply within {self.timeout:g} s. Raise its time-out.") from error
        except aiohttp.ClientError as error:
            # Not its repr, which may hold the request's headers, and so a key.
            cause = f"{type(error).__name__}: {error}"
            raise _Interrupted(f"The call to {address} broke off ({cause}). See the service's log.") from error
        if reply.status < 300:
            return bytes(received)
        said = hide_known(received[:MAX_REFUSAL_BYTES].decode(errors="replace"), [*filter(None, self.headers.values())])
        raise _refusal(address, reply.status, said, _seconds_in(reply.headers.get("Retry-After", "")))


def _refusal(address: str, status: int, said: str, retry_after: float) -> ServiceError:
    message = f"{address} answered with status {status}: {' '.join(said[:300].split())}"
    if retry_after > LONGEST_RETRY_AFTER_SECONDS:
        return ServiceError(f"{message} It asks for a pause of {retry_after:.0f} s. Try again then.", status)
    if status != TOO_MANY_REQUESTS and status < 500:
        return ServiceError(message, status)
    error = (_NotDelivered if status == TOO_MANY_REQUESTS else _Interrupted)(message, status)
    error.retry_after = retry_after
    return error


def _seconds_in(retry_after: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date. 0 if it is neither."""
    try:
        if retry_after.replace(".", "", 1).isdecimal():
            return float(retry_after)
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0.0


def _wait(state: RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)
    return max(asked, wait_exponential(FIRST_WAIT_SECONDS, LONGEST_BACK_OFF_SECONDS)(state))
