"""The selector service: vLLM's /classify route on a cross-encoder."""

import argparse
from typing import Any

from flask import Flask, abort, request

from agent_r1.services.server import create_service, serve_command
from recipes.paper_search import prompts
from recipes.paper_search.env.cross_encoder import CrossEncoder

PORT = 8000
DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_INPUTS = 256
MAX_INPUT_CHARACTERS = 16_000


def create_app(model: str, device: str) -> Flask:
    encoder, app = CrossEncoder(model, device), create_service(__name__)

    @app.get("/health")
    def health() -> dict[str, Any]:
        return {"status": "ok"}

    @app.post("/classify")
    def classify() -> dict[str, Any]:
        body = request.get_json(force=True)
        pairs = _pairs(body.get("input") if isinstance(body, dict) else None)
        if body.get("model") not in (None, model):
            abort(404, f"This service has the model {model}. Set recipe.selector_model to that.")
        results = [_result(index, score) for index, score in enumerate(encoder.scores(pairs))]
        return {"object": "list", "model": model, "data": results}

    return app


def _pairs(given: Any) -> list[tuple[str, str]]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list) and 0 < len(texts) <= MAX_INPUTS):
        abort(400, f"The body must be a JSON object whose input is a text, or a list of 1 to {MAX_INPUTS} texts.")
    pairs = []
    for text in texts:
        if not (isinstance(text, str) and len(text) <= MAX_INPUT_CHARACTERS and (pair := prompts.selector_pair(text))):
            abort(
                400,
                f"Each input must have at most {MAX_INPUT_CHARACTERS} characters, laid out as {prompts.SELECTOR!r}.",
            )
        pairs.append(pair)
    return pairs


def _result(index: int, score: float) -> dict[str, Any]:
    """One result in the layout of /classify. The last class is "irrelevant", as with the published selector."""
    label = "relevant" if score >= 0.5 else "irrelevant"
    return {"index": index, "label": label, "probs": [score, 1 - score], "num_classes": 2}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a cross-encoder (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    serve_command(parser, create_app, PORT)
