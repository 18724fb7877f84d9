"""The viewer's routes."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from flask.json.provider import DefaultJSONProvider

from agent_r1.config.keys import flatten
from agent_r1.config.secrets import without_secrets
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import AgentR1Error
from agent_r1.runs.diagnosis import diagnose
from agent_r1.services.server import LOOPBACK, create_service
from agent_r1.viewer.failures import count_failures, read_failures
from agent_r1.viewer.files import SPLITS, RunFiles, rollout_name
from agent_r1.viewer.group import read_group
from agent_r1.viewer.metrics import Line, curves
from agent_r1.viewer.shelf import Run, Shelf
from agent_r1.viewer.spelling import CheckpointSpeller
from agent_r1.viewer.trajectories import Query, compare

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
WATCHED = ("run.json", "report.json", "metrics.jsonl", "errors.jsonl", "config.yaml", "rollouts")

Json = dict[str, Any]


def create_app(paths: Sequence[Path]) -> Flask:
    shelf = Shelf(paths)
    app = create_service(__name__)
    app.json = _BrowserJson(app)
    # Otherwise a web page could point a name of its own at this machine, and read the runs.
    app.config["TRUSTED_HOSTS"] = [LOOPBACK, "localhost"]
    app.register_error_handler(AgentR1Error, lambda error: ({"error": str(error)}, 422))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    def run(argument: str = "run") -> Run:
        return shelf.open(request.args[argument]) or abort(404, f"No run named {request.args[argument]} is open.")

    routes: dict[str, Callable[[], Any]] = {
        "runs": lambda: [_describe(name, files) for name, files in shelf.listing().items()],
        "overview": lambda: _overview(run()),
        "iterations": lambda: run().files.iterations(),
        "trajectories": lambda: run().trajectories.search(_query(run().files)),
        "group": lambda: _group(run()),
        "comparison": lambda: _comparison(run("before_run"), run("after_run")),
        "failures": lambda: read_failures(run().files),
        "settings": lambda: _settings(run().files),
    }
    for name, route in routes.items():
        app.add_url_rule(f"/api/{name}", name, route)
    app.add_url_rule("/", "page", lambda: app.send_static_file("index.html"))
    return app


def _describe(name: str, files: RunFiles) -> Json:
    stamps = [files.stamp(each) for each in WATCHED]
    return {
        "name": name,
        "inner": files.path != files.root,
        "version": str(stamps),
        "idle_seconds": time.time() - max(stamps)[0] / 1e9,
    }


def _overview(run: Run) -> Json:
    columns = run.metrics.read()
    history = [Line(columns, index) for index in range(len(columns["step"]))]
    is_evaluation = run.files.locate("report.json").is_file()
    return {
        "iteration": history[-1]["step"] if history else None,
        "curves": curves(columns),
        "findings": [asdict(finding) for finding in diagnose(history)],
        "failures": count_failures(run.files),
        "report": run.files.read_json("report.json", ["interval", "pass_at"]) if is_evaluation else None,
    }


def _query(files: RunFiles) -> Query:
    split = _split()
    iterations = files.iterations()[split] if request.args.get("iteration") == "all" else [_whole("iteration")]
    task, role, ending, order = (request.args.get(name, "") for name in ("task", "role", "ending", "order"))
    least, most = (request.args.get(name, type=float) for name in ("least", "most"))
    return Query(split, iterations, task, role, ending, least, most, order, request.args.get("page", 0, int))


def _group(run: Run) -> Json:
    split, iteration = _split(), _whole("iteration")
    summary = run.trajectories.summary(split, iteration)
    name, task, row = rollout_name(split, iteration), request.args["task"], request.args.get("row", 0, int)
    return read_group(run.files, name, summary, task, row, CheckpointSpeller(run.files))


def _comparison(before: Run, after: Run) -> Json:
    sides = (before.trajectories, _whole("before")), (after.trajectories, _whole("after"))
    change, task = request.args.get("change", ""), request.args.get("task", "")
    return compare(*sides, change, task, request.args.get("page", 0, int))


def _settings(files: RunFiles) -> Json:
    path = files.locate("config.yaml")
    return without_secrets(flatten(read_yaml(path))) if path.is_file() else {}


def _split() -> str:
    return request.args["split"] if request.args["split"] in SPLITS else abort(400, "split must be train or val.")


def _whole(name: str) -> int:
    value = request.args.get(name, type=int)
    return abort(400, f"{name} must be a whole number.") if value is None else value


class _BrowserJson(DefaultJSONProvider):
    """Browsers refuse NaN and Infinity in JSON, so those go as null."""

    sort_keys = False

    def dumps(self, obj: Any, **kwargs: Any) -> str:
        try:
            return super().dumps(obj, allow_nan=False, **kwargs)
        except ValueError:
            return super().dumps(json.loads(super().dumps(obj), parse_constant=lambda name: None), **kwargs)
