"""A service that a run needs: it is started, checked and stopped with the run, unless its URL is given."""

import asyncio
import atexit
import json
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agent_r1.config.urls import is_base_url
from agent_r1.errors import ConfigError
from agent_r1.processes.concurrency import in_thread
from agent_r1.processes.supervisor import python_command, start, supervised
from agent_r1.services.http import ATTEMPTS, ServiceClient, ServiceError

LOG_LINES_SHOWN = 12
EXIT_SECONDS = 0.2
"""How long to wait for an exit status. A dying process closes its connections a moment before it has one."""


@dataclass(frozen=True)
class Service:
    """A server that a run starts on loopback when it first needs it, and stops at its end."""

    name: str
    """The service's name in messages, as in "the <name> service"."""
    factory: str
    """`module:function`, which takes the `arguments` and returns a Flask app."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The factory's keyword arguments, which must be JSON values."""
    url: str | None = None
    """The URL of a service that is running already. Nothing is started then."""
    url_key: str = "its URL"
    """The setting that `url` came from."""
    timeout: float = 30.0
    start_timeout: float = 600.0
    health_route: str | None = "health"
    """The route of the health check. None leaves a given URL unchecked, but a started service must answer /health."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    attempts: int = ATTEMPTS
    requests_per_second: float | None = None

    def connect(self) -> ServiceClient:
        """A client of the healthy service. Only a run's first call waits: later ones find the same service."""
        key = json.dumps([self.name, self.factory, dict(self.arguments), self.url], sort_keys=True)
        if key not in _connected:
            with _connecting:
                if key not in _connected:
                    _connected[key] = self._check_url(self.url) if self.url else self._start()
        return self._configured(_connected[key])

    def _configured(self, client: ServiceClient) -> ServiceClient:
        rate = self.requests_per_second
        return replace(
            client, timeout=self.timeout, headers=self.headers, attempts=self.attempts, requests_per_second=rate
        )

    def _check_url(self, url: str) -> ServiceClient:
        if not is_base_url(url):
            raise ConfigError(f"{self.url_key} must be like http://127.0.0.1:8000, with no password in it.")
        client = self._configured(ServiceClient(url))
        if self.health_route:
            try:
                _wait_for(client, self.health_route)
            except ServiceError as error:
                raise ServiceError(
                    f"The {self.name} service is not healthy: {error}\n"
                    f"Check {self.url_key}, or leave it unset to have the run start its own."
                ) from error
        return client

    def _start(self) -> ServiceClient:
        child = _Child(self)
        _children.append(child)
        # Its socket listens already, so this one call waits until the app is ready.
        client = ServiceClient(child.url, self.start_timeout, attempts=1, check_alive=child.check_alive)
        try:
            _wait_for(client, self.health_route or "health")
        except BaseException:
            _children.remove(child)
            child.stop()
            raise
        child.was_healthy = True
        return client


class _Child:
    def __init__(self, service: Service) -> None:
        # Imported here, so that only runs with a service load Flask.
        from agent_r1.services.server import listen, url_of

        self.name, self.was_healthy = service.name, False
        self._ending: str | None = None
        with tempfile.NamedTemporaryFile(prefix="agent_r1-service-", suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            # Not on the command line, which every user of the machine can read.
            with listen() as listener, tempfile.TemporaryFile("w+") as order:
                self.url = url_of(listener)
                json.dump({"factory": service.factory, "arguments": dict(service.arguments)}, order)
                order.seek(0)
                command = python_command("agent_r1.services.child:main")
                self.process = start(command, stdin=order, stdout=log, stderr=log, pass_fds=[listener])

    def check_alive(self) -> None:
        if not self._ending and (status := self.process.wait(0 if self.was_healthy else EXIT_SECONDS)) is not None:
            self._ending = self._describe_end(status)
        if self._ending:
            raise ServiceError(self._ending)

    def _describe_end(self, status: int) -> str:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        said = "\n".join(self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_LINES_SHOWN:])
        if not self.was_healthy:
            return f"The {self.name} service could not start: {said or f'it {how}.'}"
        last_words = f" Its log ends:\n{said}" if said else ""
        return f"The {self.name} service {how}. A new run starts it again.{last_words}"

    def stop(self) -> None:
        self._ending = self._ending or f"The {self.name} service was stopped, as its run ended."
        self.process.kill()
        self.process.wait()
        self._log.unlink(missing_ok=True)


_connected: dict[str, ServiceClient] = {}
_children: list[_Child] = []
_connecting = threading.Lock()


def running_services() -> dict[str, int]:
    """The process id of each service that was started here, by name."""
    return {child.name: child.process.pid for child in _children if child.process.poll() is None}


@atexit.register
def stop_services() -> None:
    _connected.clear()
    while _children:
        _children.pop().stop()


@contextmanager
def services_stopped_afterwards() -> Iterator[None]:
    """The context of a run, at whose end its services and all its other child processes are stopped."""
    with supervised():
        try:
            yield
        finally:
            stop_services()


def _wait_for(client: ServiceClient, route: str) -> None:
    # In a thread, as the caller may be on an event loop.
    in_thread(lambda: asyncio.run(client.check(route))).result()
