"""The viewer's routes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from flask.json.provider import DefaultJSONProvider

from agent_r1.content import MARK
from agent_r1.errors import AgentR1Error, RunError
from agent_r1.images import IMAGES_FOLDER, ImageError, as_png, read_image
from agent_r1.services.server import LOOPBACK, create_service
from agent_r1.viewer.comparison import Validation, compare
from agent_r1.viewer.files import SPLITS, RunFiles
from agent_r1.viewer.group import read_group
from agent_r1.viewer.metrics import curves
from agent_r1.viewer.run_registry import WATCHED, Run, RunRegistry, idle_seconds, status_of
from agent_r1.viewer.trajectories import Query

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
LARGEST_SIDE = 1024
OWN_TO_A_SEED = ("trainer.seed", "trainer.default_local_dir", "trainer.experiment_name")

Json = dict[str, Any]


def create_app(paths: Sequence[Path]) -> Flask:
    registry = RunRegistry(paths)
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
        return registry.open(request.args[argument]) or abort(404, f"No run named {request.args[argument]} is open.")

    routes: dict[str, Callable[[], Any]] = {
        "runs": lambda: [_describe(name, files) for name, files in registry.listing().items()],
        "overview": lambda: _overview(run()),
        "iterations": lambda: {**run().trajectories.iterations(), "measured_since": run().files.measured_since()},
        "trajectories": lambda: run().trajectories.search(_query(run())),
        "group": lambda: _group(run()),
        "comparison": lambda: _comparison(run("before_run"), run("after_run")),
        "failures": lambda: run().failures.catch_up().by_cause(),
        "settings": lambda: run().settings(),
    }
    for name, route in routes.items():
        app.add_url_rule(f"/api/{name}", name, route)
    app.add_url_rule("/api/image/<key>", "image", lambda key: _image(registry, key))
    app.add_url_rule("/", "page", lambda: app.send_static_file("index.html"))
    return app


def _image(registry: RunRegistry, key: str) -> Response:
    """An image as the model was given it. Its key names its content, so any open run's copy will do."""
    name = f"{IMAGES_FOLDER}/{key}"
    for files in registry.listing().values() if MARK.fullmatch(f"<image:{key}>") else ():
        if (files.path / name).is_file():
            try:
                pixels = read_image(files.locate(name)).pixels()
            except ImageError as error:
                raise RunError(str(error)) from None
            pixels.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
            return Response(as_png(pixels), mimetype="image/png")
    return abort(404, "No open run has this image.")


def _describe(name: str, files: RunFiles) -> Json:
    status = status_of(files)
    return {
        "name": name,
        "inner": files.path != files.root,
        "version": str([status.state, *map(files.stamp, WATCHED)]),
        "idle_seconds": idle_seconds(files),
        **{key: getattr(status, key) for key in ("state", "cause", "total_steps")},
    }


def _overview(run: Run) -> Json:
    columns, findings = run.metrics.read()
    is_evaluation = run.files.locate("report.json").is_file()
    return {
        "iteration": columns["step"][-1] if len(columns["step"]) else None,
        "curves": curves(columns, run.files.measured_since()),
        "findings": list(map(asdict, findings)),
        "failures": len(run.failures.catch_up()),
        "report": run.files.read_json("report.json", ["interval", "pass_at"]) if is_evaluation else None,
        **_from_settings(run),
    }


def _from_settings(run: Run) -> Json:
    """The overview's fields that come from config.yaml. Runs with the same `setup` differ only in their seeds.

    A damaged file gives none, and is named under Settings.
    """
    try:
        settings = run.settings()
    except AgentR1Error:
        return {}
    shared = sorted((key, value) for key, value in settings.items() if key not in OWN_TO_A_SEED)
    return {
        "setup": hashlib.sha256(repr(shared).encode()).hexdigest()[:16] if settings else None,
        "seed": settings.get("trainer.seed"),
        "planned_steps": settings.get("trainer.total_training_steps"),
    }


def _query(run: Run) -> Query:
    split, is_all = _split(), request.args.get("iteration") == "all"
    iterations = run.trajectories.iterations()[split] if is_all else [_whole("iteration")]
    texts = {name: request.args.get(name, "") for name in ("task", "role", "ending", "signal", "order")}
    least, most = (request.args.get(name, type=float) for name in ("least", "most"))
    return Query(split, iterations, **texts, least=least, most=most, page=request.args.get("page", 0, int))


def _group(run: Run) -> Json:
    return read_group(run, _split(), _whole("iteration"), request.args["task"], request.args.get("row", 0, int))


def _comparison(before: Run, after: Run) -> Json:
    sides = Validation(before.trajectories, _whole("before")), Validation(after.trajectories, _whole("after"))
    change, task = request.args.get("change", ""), request.args.get("task", "")
    return compare(*sides, change, task, request.args.get("page", 0, int))


def _split() -> str:
    return request.args["split"] if request.args["split"] in SPLITS else abort(400, "split must be train or val.")


def _whole(name: str) -> int:
    value = request.args.get(name, type=int)
    return abort(400, f"{name} must be a whole number.") if value is None else value


class _BrowserJson(DefaultJSONProvider):
    """A JSON provider that sends NaN and Infinity as null, since browsers refuse them."""

    sort_keys = False

    def dumps(self, obj: Any, **kwargs: Any) -> str:
        try:
            return super().dumps(obj, allow_nan=False, **kwargs)
        except ValueError:
            return super().dumps(json.loads(super().dumps(obj), parse_constant=lambda name: None), **kwargs)
