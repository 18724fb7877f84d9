"""The WebShop server. It is stateless: a client sends env_state back with each action."""

import argparse
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

from flask import Flask, abort, request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agent_r1.errors import DataError
from agent_r1.services.server import create_service, serve_command
from recipes.webshop.env.full_catalog import Catalog
from recipes.webshop.env.goals import Goal, load_goals
from recipes.webshop.env.nouns import NounFinder, require_packages
from recipes.webshop.env.shop import SEARCH_TOP_K, Shop, available_actions
from recipes.webshop.env.state import HOME, ImpossibleState, State
from recipes.webshop.layout import GOALS, STORE
from recipes.webshop.reward_fn import is_success

PORT = 4111
MAX_BODY_BYTES = 2**16
Reply = dict[str, Any]


class Reset(BaseModel):
    model_config = ConfigDict(strict=True)

    goal_index: Annotated[int, Field(ge=0)]


class Step(Reset):
    env_state: State
    action: str


Body = TypeVar("Body", bound=Reset)


def create_app(data_dir: str) -> Flask:
    shop, goals = _open_shop(Path(data_dir).expanduser())
    app = create_service(__name__)

    @app.get("/health")
    def health() -> Reply:
        sizes = {"num_products": len(shop.catalog), "num_goals": len(goals), "search_top_k": SEARCH_TOP_K}
        return {"status": "ok", "pid": os.getpid(), "dataset_mode": "full", **sizes}

    @app.post("/reset")
    def reset() -> Reply:
        body, goal = _read(Reset, goals)
        return _view(
            shop, HOME, {"goal_index": body.goal_index, "asin": goal.asin, "instruction": goal.instruction_text}
        )

    @app.post("/step")
    def step() -> Reply:
        body, goal = _read(Step, goals)
        try:
            return _step(shop, goal, body)
        except ImpossibleState as error:
            abort(400, f"env_state: {error}.")

    return app


def _open_shop(folder: Path) -> tuple[Shop, list[Goal]]:
    require_packages()
    goals, catalog = load_goals(folder / GOALS), Catalog(folder)
    try:
        # A few are enough to tell the files of two shops apart.
        for goal in goals[:: len(goals) // 100 + 1]:
            catalog.product(goal.asin)
    except KeyError as error:
        raise DataError(f"{folder / GOALS} asks for {error}, which {STORE} lacks. Pull both again.") from None
    return Shop(catalog, NounFinder()), goals


def _read(form: type[Body], goals: list[Goal]) -> tuple[Body, Goal]:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        abort(400, f"The body has over {MAX_BODY_BYTES} bytes.")
    try:
        body = form.model_validate_json(request.get_data())
    except ValidationError as error:
        first = error.errors()[0]
        abort(400, f"{'.'.join(map(str, first['loc'])) or 'The body':.100}: {first['msg']}.")
    if body.goal_index >= len(goals):
        abort(400, f"goal_index: this shop's goals are 0 to {len(goals) - 1}.")
    return body, goals[body.goal_index]


def _step(shop: Shop, goal: Goal, body: Step) -> Reply:
    state, error = shop.act(body.env_state, body.action)
    info: Reply = {"error": error} if error else {}
    if done := state.page_type == "done":
        info |= shop.score(goal, state)
        info["success"] = is_success(info["task_score"])
    return _view(shop, state, info) | {"reward": float(info.get("success", 0)), "done": done}


def _view(shop: Shop, state: State, info: Reply) -> Reply:
    page = shop.page(state)
    actions = available_actions(state, page)
    return {"observation": page.text, "env_state": state.model_dump(), "info": info | {"available_actions": actions}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="data/webshop_full", help="default: %(default)s")
    serve_command(parser, create_app, PORT)
