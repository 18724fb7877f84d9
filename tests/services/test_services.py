"""Services that start with a run, and the client's manners towards a busy one."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import psutil
import pytest
from flask import Flask, request

from agent_r1.errors import ConfigError
from agent_r1.services import http
from agent_r1.services.http import ServiceClient, ServiceError
from agent_r1.services.managed import Service, running_services, services_stopped_afterwards
from tests.helpers.loopback import serve
from tests.helpers.processes import wait_for

APP = """
import subprocess
import time
from flask import abort, request
from agent_r1.errors import DataError
from agent_r1.services.server import create_service

def create_app(greeting):
    if greeting == "missing":
        raise DataError("words.txt is missing. Pull it.")
    if greeting == "slow":
        time.sleep(60)
    if greeting == "hej":
        subprocess.Popen(["sleep", "60"])
    app = create_service(__name__)
    app.get("/health", endpoint="health")(lambda: {"status": "ok"})
    app.get("/crash", endpoint="crash")(lambda: 1 / 0)
    app.post("/greet", endpoint="greet")(lambda: {"text": f"{greeting} {request.json or abort(400, 'Say who.')}"})
    return app
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)
    (tmp_path / "greeter.py").write_text(APP)
    with services_stopped_afterwards():
        yield f"{tmp_path / 'greeter.py'}:create_app"


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


def test_a_service_starts_once_on_loopback_and_stops_with_the_run(factory):
    async def crowd(client):
        return await asyncio.gather(*(client.post("greet", str(number)) for number in range(200)))

    with services_stopped_afterwards():
        client = Service("greeting", factory, {"greeting": "hej"}).connect()
        assert Service("greeting", factory, {"greeting": "hej"}).connect().url == client.url
        assert asyncio.run(crowd(client)) == [{"text": f"hej {number}"} for number in range(200)]
        process = psutil.Process(running_services()["greeting"])
        (grandchild,) = process.children()
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
        for call, status, text in (
            (client.post("greet", ""), 400, "Say who"),
            (client.get("crash"), 500, r"ZeroDivisionError in greeter.py:\d+"),
        ):
            with pytest.raises(ServiceError, match=text) as refusal:
                asyncio.run(call)
            assert refusal.value.status == status

        assert Service("other", "no:such", url=client.url).connect().url == client.url
        assert list(running_services()) == ["greeting"]
    assert has_ended(process) and has_ended(grandchild) and not running_services()


def test_the_death_of_a_service_is_named(factory):
    client = Service("greeting", factory, {"greeting": "hi"}).connect()
    os.kill(running_services()["greeting"], signal.SIGKILL)
    wait_for(lambda: not running_services())
    with pytest.raises(ServiceError, match="The greeting service was killed by signal 9"):
        asyncio.run(client.post("greet", "you"))


@pytest.mark.parametrize(
    ("greeting", "seconds", "message"),
    [("missing", 60, "could not start: words.txt is missing. Pull it.$"), ("slow", 0.3, "no reply within 0.3 s")],
)
def test_a_service_that_does_not_start_says_why_and_leaves_nothing(factory, greeting, seconds, message):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ServiceError, match=message):
        Service("greeting", factory, {"greeting": greeting}, start_timeout=seconds).connect()
    assert set(psutil.Process().children(recursive=True)) <= before | set(psutil.Process().children())


def test_a_given_url_is_checked(factory):
    with serve(Flask(__name__)) as url:
        with pytest.raises(ServiceError, match="(?s)not healthy.*404.*recipe.url"):
            Service("greeting", factory, url=url, url_key="recipe.url").connect()
        assert Service("greeting", factory, url=url, health_route=None).connect().url == url
    terse = Flask(__name__)
    terse.get("/health")(lambda: "")
    with serve(terse) as url:
        assert Service("terse", factory, url=url).connect().url == url
    for url in ("127.0.0.1:4111", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"):
        with pytest.raises(ConfigError, match="recipe.url must be like") as refusal:
            Service("greeting", factory, url=url, url_key="recipe.url").connect()
        assert "secret" not in str(refusal.value)
    assert not running_services()


def test_a_service_does_not_outlive_a_killed_run(factory):
    script = "from agent_r1.services.managed import *; Service('a', sys.argv[1], {'greeting': 'hej'}).connect()"
    command = [sys.executable, "-uc", f"import sys; {script}; print(running_services()['a']); input()", factory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        service = psutil.Process(int(run.stdout.readline()))
        run.kill()
    assert has_ended(service)


def test_the_client_pauses_as_long_as_it_is_asked_to(monkeypatch):
    in_a_minute = format_datetime(datetime.now(UTC) + timedelta(seconds=100), usegmt=True)
    asked, pauses, app = iter(["7", in_a_minute, "soon", None, "86400"]), [], Flask(__name__)

    @app.get("/busy")
    def busy():
        pause = next(asked)
        echo = {"key": request.headers["x-api-key"], "query": request.args["query"]}
        return (f"slow down, {echo['key']}", 429, {"Retry-After": pause}) if pause else echo

    wait = http._wait
    monkeypatch.setattr(http, "_wait", lambda state: pauses.append(wait(state)) or 0)
    with serve(app) as url:
        client = ServiceClient(url, headers={"x-api-key": "secret"})
        assert asyncio.run(client.get("busy", {"query": "a&b=ü #"})) == {"key": "secret", "query": "a&b=ü #"}
        with pytest.raises(ServiceError, match=r"down, \*\*\* It asks for a pause of 86400 s"):
            asyncio.run(client.get("busy", {"query": ""}))
    assert pauses == [7, pytest.approx(70, abs=30), 2] and "secret" not in repr(client)
