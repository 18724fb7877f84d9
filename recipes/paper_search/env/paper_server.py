"""The local paper service: four routes of the Semantic Scholar Graph API, over a corpus of your own."""

import argparse
from datetime import date
from pathlib import Path
from typing import Any, Literal

from flask import Flask, abort, request

from agent_r1.services.server import create_service, serve_command
from recipes.paper_search.env.corpus import Corpus, Period, StoredPaper
from recipes.paper_search.papers import end_of_month, find_arxiv_id

PORT = 4000
MAX_SEARCH_PAGE, MAX_SEARCH_OFFSET = 100, 999
MAX_LINK_PAGE, MAX_LINK_OFFSET = 1000, 9999
MAX_QUERY_CHARACTERS = 2000
FIELDS = ("paperId", "title", "abstract", "year", "publicationDate", "externalIds", "authors")
PAGING = ("fields", "offset", "limit")

Reply = dict[str, Any]


def create_app(data_dir: str) -> Flask:
    corpus, app = Corpus(Path(data_dir).expanduser()), create_service(__name__)

    def find(paper_id: str) -> StoredPaper:
        return corpus.get(find_arxiv_id(paper_id) or "") or abort(404, f"Paper with id {paper_id:.80} not found")

    def links(paper_id: str, kind: Literal["citing", "cited"]) -> Reply:
        offset, limit = _number("offset", 0, 0, MAX_LINK_OFFSET), _number("limit", 100, 1, MAX_LINK_PAGE)
        found = corpus.linked(find(paper_id).id, kind, limit + 1, offset, _period())
        return _page([{f"{kind}Paper": record} for record in _records(found)], offset, limit)

    @app.get("/health")
    def health() -> Reply:
        return {"status": "ok", "papers": len(corpus)}

    @app.get("/paper/search")
    def search() -> Reply:
        _allow(*PAGING, "query", "year", "publicationDateOrYear")
        if not 0 < len(query := request.args.get("query", "").strip()) <= MAX_QUERY_CHARACTERS:
            abort(400, f"query must have 1 to {MAX_QUERY_CHARACTERS} characters.")
        offset, limit = _number("offset", 0, 0, MAX_SEARCH_OFFSET), _number("limit", 100, 1, MAX_SEARCH_PAGE)
        found = corpus.search(query, min(offset + limit, MAX_SEARCH_OFFSET) + 1, _period())
        return {"total": len(found), **_page(_records(found[offset:]), offset, limit)}

    @app.get("/paper/<path:paper_id>/citations")
    def citations(paper_id: str) -> Reply:
        _allow(*PAGING, "publicationDateOrYear")
        return links(paper_id, "citing")

    @app.get("/paper/<path:paper_id>/references")
    def references(paper_id: str) -> Reply:
        _allow(*PAGING)
        return links(paper_id, "cited")

    @app.get("/paper/<path:paper_id>")
    def paper(paper_id: str) -> Reply:
        _allow("fields")
        return _records([find(paper_id)])[0]

    return app


def _allow(*names: str) -> None:
    """Refuse a request with any other parameter, since an ignored filter would silently give wrong results."""
    if unknown := [name for name in request.args if name not in names]:
        abort(400, f"This route has no parameter {unknown[0]!r:.60}. It takes: {', '.join(names)}.")


def _number(name: str, default: int, least: int, most: int) -> int:
    value = request.args.get(name, type=int) if name in request.args else default
    if value is None or not least <= value <= most:
        abort(400, f"{name} must be a whole number from {least} to {most}.")
    return value


def _period() -> Period:
    firsts, lasts = [date.min], [date.max]
    for name, separator in (("year", "-"), ("publicationDateOrYear", ":")):
        first, is_range, last = request.args.get(name, "").partition(separator)
        try:
            firsts.append(_days(first).first)
            lasts.append(_days(last if is_range else first).last)
        except (ValueError, OverflowError):
            abort(400, f"{name} must be like 2020, or a range like 2016{separator}2020 whose ends may be left open.")
    return Period(max(firsts), min(lasts))


def _days(text: str) -> Period:
    """The period that a year, a month or a day covers. An empty text covers all time."""
    match [int(part) for part in text.split("-")] if text else []:
        case []:
            return Period()
        case [year]:
            return Period(date(year, 1, 1), date(year, 12, 31))
        case [year, month]:
            return Period(date(year, month, 1), end_of_month(year, month))
    return Period(date.fromisoformat(text), date.fromisoformat(text))


def _records(papers: list[StoredPaper]) -> list[Reply]:
    fields = ["paperId", *(request.args.get("fields") or "title").split(",")]
    if unknown := [field for field in fields if field not in FIELDS]:
        abort(400, f"Unrecognized or unsupported fields: [{', '.join(unknown):.200}]")
    return [{field: value for field, value in _record(paper).items() if field in fields} for paper in papers]


def _record(paper: StoredPaper) -> Reply:
    values = paper.id, paper.title, paper.abstract, int(paper.public_by[:4]), paper.published, {"ArXiv": paper.id}
    return dict(zip(FIELDS, [*values, []], strict=True))


def _page(items: list[Reply], offset: int, limit: int) -> Reply:
    """One page of results in the API's layout. `items` has one more than the page if another page follows."""
    return {"offset": offset, "data": items[:limit]} | ({"next": offset + limit} if len(items) > limit else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="data/pasa", help="as recipe.data_dir (default: %(default)s)")
    serve_command(parser, create_app, PORT)
