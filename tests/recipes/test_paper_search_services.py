"""The paper client against Semantic Scholar's recorded responses, and the recipe's own two services."""

import asyncio
import gzip
import json
import subprocess
import sys
from datetime import date
from statistics import fmean
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from agent_r1.errors import ConfigError
from agent_r1.services import http
from agent_r1.services.http import ServiceClient, ServiceError
from agent_r1.services.managed import stop_services
from recipes.paper_search import prompts
from recipes.paper_search.env import paper_client, paper_server, selector_server
from recipes.paper_search.env.cross_encoder import CrossEncoder
from recipes.paper_search.env.paper_client import PaperClient
from recipes.paper_search.papers import Paper
from tests.helpers.paper_search import (
    PAPERS,
    expert,
    json_server,
    off_topic,
    prepare,
    settings,
    validation_tasks,
    write_raw,
)
from tests.helpers.support import ROOT, play, tool_call, write_jsonl


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture(scope="module")
def recordings(real_data):
    lines = (real_data / "paper_search/semantic_scholar_responses.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def replay(recordings, name):
    """By route and offset."""
    chosen = [(urlsplit(each["url"]), each) for each in recordings if each["name"] == name]
    replies = {(url.path, dict(parse_qsl(url.query)).get("offset")): each for url, each in chosen}

    def answer(request):
        recorded = replies[request.path, request.params.get("offset")]
        return recorded["status"], recorded["response"]

    return answer


def ask(answer, method, *args, rate=None):
    with json_server(answer) as server:
        client = PaperClient(ServiceClient(f"{server.url}/graph/v1", requests_per_second=rate))
        return asyncio.run(getattr(client, method)(*args)), server.requests


def paper(service_id):
    return Paper(service_id, service_id, "", "")


def with_abstracts(answer):
    """The recordings asked for titles alone."""

    def completed(request):
        status, page = answer(request)
        links = [{kind: record | {"abstract": "Text."} for kind, record in link.items()} for link in page["data"]]
        return status, page | {"data": links}

    return completed


def test_recorded_searches(recordings):
    answer = replay(recordings, "search_paper_next_page")
    papers, requests = ask(answer, "search", "turing-test", 10, None)
    first = answer(requests[0])[1]["data"]
    assert [(each.id, each.abstract) for each in papers] == [(record["paperId"], "") for record in first[:10]]
    assert [request.params["query"] for request in requests] == ["turing test"]
    papers, requests = ask(answer, "search", "turing", 150, None)
    assert len(papers) == 150 and [request.params["offset"] for request in requests] == ["0", "100"]
    assert ask(replay(recordings, "empty_paginated_results"), "search", "x", 10, None)[0] == []


def test_recorded_links_are_paged_and_unresolved_ones_skipped(recordings):
    answer = with_abstracts(replay(recordings, "get_paper_references"))
    papers, requests = ask(answer, "linked", paper("10.2139/ssrn.2250500"), 0, 99, None)
    ids = [link["citedPaper"]["paperId"] for request in requests for link in answer(request)[1]["data"]]
    assert len(ids) == 67 and None in ids and [each.id for each in papers] == list(filter(None, ids))
    citing = replay(recordings, "get_paper_citations")
    papers, requests = ask(with_abstracts(citing), "linked", paper("CorpusID:14514057"), 150, 0, None)
    assert (len(papers), len(requests)) == (150, 2)
    papers, requests = ask(citing, "linked", paper("CorpusID:14514057"), 30, 0, None)
    assert (papers, len(requests)) == ([], 5)


def test_recorded_records_errors_and_the_cut_off(recordings):
    by_name = {each["name"]: each for each in reversed(recordings)}
    missing, refused = (
        (by_name[name]["status"], by_name[name]["response"]) for name in ("not_found", "bad_query_parameters")
    )
    assert ask(lambda request: missing, "look_up", ["2001.00001"], None)[0] == []
    with pytest.raises(ServiceError, match="Unrecognized or unsupported fields"):
        ask(lambda request: refused, "search", "x", 1, None)
    full = [record for record in by_name["get_papers_return_not_found"]["response"] if record]
    assert set(paper_client.FIELDS.split(",")) <= full[0].keys()
    papers, (request,) = ask(lambda request: {"data": full}, "search", "x", 5, date(2025, 1, 1))
    assert [each.title for each in papers] == [record["title"] for record in full]
    assert any(
        dict(parse_qsl(urlsplit(each["url"]).query)).items()
        >= {("publicationDateOrYear", request.params["publicationDateOrYear"])}
        for each in recordings
    )
    assert [each.id for each in ask(lambda request: {"data": full}, "search", "x", 5, date(2002, 1, 1))[0]] == [
        full[0]["paperId"]
    ]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"publicationDate": "2023-06-14", "year": 2023}, True),
        ({"publicationDate": "2023-06-15", "year": 2023}, False),
        ({"publicationDate": None, "year": 2023}, False),
        ({"year": 2022, "externalIds": None}, True),
        ({"year": None}, False),
        ({"publicationDate": "2024-01-01", "externalIds": {"ArXiv": "2305.00001"}}, True),
        ({"externalIds": {"ArXiv": "2306.00001"}}, False),
        ({"externalIds": {"ArXiv": "solv-int/9901001"}}, True),
        ({"year": 2000, "title": None}, False),
    ],
)
def test_no_later_paper_leaks_through_a_service_that_ignores_the_cut_off(fields, kept):
    link = {"citedPaper": {"paperId": "a", "title": "T", "abstract": "A", **fields}}
    papers, _ = ask(lambda request: {"data": [link]}, "linked", paper("b"), 0, 5, date(2023, 6, 15))
    assert bool(papers) == kept


@pytest.mark.parametrize("reply", [{"message": "hello"}, [], (404, {"error": "Not Found"}), (403, {}), (503, {})])
def test_an_outage_or_another_service_is_no_empty_result(reply):
    for call in (("search", "x", 1, None), ("linked", paper("a"), 1, 1, None), ("look_up", ["2001.00001"], None)):
        with pytest.raises(ServiceError):
            ask(lambda request: reply, *call)


def test_withheld_references_are_an_empty_list():
    assert ask(lambda request: {"data": None, "citingPaperInfo": {}}, "linked", paper("a"), 0, 9, None)[0] == []


def test_every_attempt_is_paced_and_waits_as_long_as_a_429_asks(monkeypatch):
    clock, sleep = [0.0], asyncio.sleep
    monkeypatch.setattr(http, "_last_request", {})
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: clock.append(clock[-1] + seconds) or sleep(0))
    replies, times = [{"data": []}, (429, {}, {"Retry-After": "70"}), (503, {}), (429, {})], []
    assert ask(lambda request: times.append(clock[-1]) or replies.pop(), "search", "x", 1, None, rate=0.125)[0] == []
    assert times == [0, 8, 16, 86]
    ask(lambda request: {"data": []}, "linked", paper("a"), 1, 1, None, rate=0.125)
    assert clock[-1] >= 94


def test_the_key_is_sent_and_shown_nowhere(chat, data_dir, monkeypatch):
    monkeypatch.setenv("PAPER_SEARCH_API_KEY", " secret\n")
    with json_server(lambda request: (403, {"message": "Forbidden"})) as server:
        overrides = settings(data_dir, "recipe.reward=labels", f"recipe.paper_url={server.url}")
        (episode,), _ = play(chat, expert, validation_tasks(overrides)[:1], *overrides)
    assert server.requests[0].headers["x-api-key"] == "secret"
    assert "Forbidden" in episode.error and "recipe.paper_url" in episode.error and "secret" not in episode.traceback


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    raw = write_raw(tmp_path_factory.mktemp("raw"))
    old = {"arxiv_id": "solv-int/9901001v1", "title": "Solitons", "abstract": None, "published": "1999-01-05"}
    write_jsonl(raw / "papers.jsonl", [*PAPERS, old | {"references": ["1901.00010", "1111.1111"]}])
    yield prepare(tmp_path_factory.mktemp("data"), "--source", raw)
    stop_services()


@pytest.fixture(scope="module")
def get(data_dir):
    return paper_server.create_app(str(data_dir)).test_client().get


def test_the_paper_service_answers_like_the_api(get):
    assert get("/paper/ARXIV:solv-int/9901001?fields=abstract,year,publicationDate,externalIds,authors").json == {
        "paperId": "solv-int/9901001",
        "abstract": None,
        "year": 1999,
        "publicationDate": "1999-01-05",
        "externalIds": {"ArXiv": "solv-int/9901001"},
        "authors": [],
    }
    assert get("/paper/solv-int/9901001/references").json == {
        "offset": 0,
        "data": [{"citedPaper": {"paperId": "1901.00010", "title": "Origins of xseonaclov"}}],
    }
    first, second = (get(f"/paper/2001.00010/citations?limit=1&offset={offset}").json for offset in (0, 1))
    assert (first["next"], "next" in second) == (1, False)
    assert [page["data"][0]["citingPaper"]["paperId"] for page in (first, second)] == ["2401.00010", "2101.00010"]
    pages = [get(f"/paper/search?query=surveys&limit=8&offset={offset}").json for offset in (0, 8, 16)]
    assert [page.get("next") for page in pages] == [8, 16, None]
    assert len({record["paperId"] for page in pages for record in page["data"]}) == 20


@pytest.mark.parametrize(
    ("period", "months"),
    [
        ("year=2020", ["2001"]),
        ("year=2021-", ["2401"]),
        ("publicationDateOrYear=2020-01", ["2001"]),
        ("publicationDateOrYear=:2024-01-30", ["2001"]),
        ("publicationDateOrYear=2020:2024-01-31", ["2001", "2401"]),
    ],
)
def test_the_paper_service_filters_by_date(get, period, months):
    assert sorted(record["paperId"][:4] for record in get(f"/paper/search?query=tides&{period}").json["data"]) == months


def test_a_search_looks_past_the_best_matches_for_early_enough_ones(tmp_path):
    rows = [{"arxiv_id": f"2401.{number:05}", "title": "Tides", "abstract": ""} for number in range(150)]
    rows.append({"arxiv_id": "1901.00001", "title": "Of tides, winds and much else", "abstract": ""})
    app = paper_server.create_app(str(prepare(tmp_path, "--corpus", write_jsonl(tmp_path / "papers.jsonl", rows))))
    assert (
        app.test_client().get("/paper/search?query=tides&limit=1&year=-2020").json["data"][0]["paperId"] == "1901.00001"
    )


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("search", 400, "query must"),
        ("search?query=a&limit=101", 400, "1 to 100"),
        ("search?query=a&offset=x", 400, "offset must"),
        ("search?query=a&year=soon", 400, "year must"),
        ("search?query=a&publicationDateOrYear=2020-13", 400, "publicationDateOrYear must"),
        ("search?query=a&venue=x", 400, "no parameter 'venue'"),
        ("2001.00010?fields=unknown", 400, "Unrecognized or unsupported fields: [unknown]"),
        ("0/citations", 404, "Paper with id 0 not found"),
    ],
)
def test_the_paper_service_refuses_bad_requests(get, address, status, message):
    reply = get(f"/paper/{address}")
    assert reply.status_code == status and message in reply.json["error"]


@pytest.fixture(scope="module")
def selector():
    """The default cross-encoder, served with the documented command."""
    command = [sys.executable, "-m", "recipes.paper_search.env.selector_server", "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = process.stdout.readline()
            assert announcement.startswith("Serving on http://127.0.0.1:")
            yield announcement.split()[-1]
        finally:
            process.kill()


def classify(selector, body):
    return [result["probs"] for result in asyncio.run(ServiceClient(selector).post("classify", body))["data"]]


def test_the_selector_gives_the_cross_encoders_probability_in_any_batch(selector):
    query, papers = "What erupts?\nTitle: {title}", [Paper("", "", row["title"], row["abstract"]) for row in PAPERS[:5]]
    texts = [prompts.selector_input(prompts.SELECTOR, query, each) for each in papers]
    together = classify(selector, {"input": texts})
    assert together == [classify(selector, {"input": text})[0] for text in texts]
    name = selector_server.DEFAULT_MODEL
    documents = [f"{each.title}. {each.abstract}" for each in papers]
    inputs = AutoTokenizer.from_pretrained(name)([query] * 5, documents, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0].sigmoid()
    assert [1 - probs[-1] for probs in together] == pytest.approx(expected.tolist(), rel=1e-3)
    for body, message in [([], "JSON object"), ({"input": texts * 52}, "256"), ({"input": "Hi"}, "laid out as")]:
        with pytest.raises(ServiceError, match=f"400.*{message}"):
            classify(selector, body)
    with pytest.raises(ServiceError, match="404.*recipe.selector_model"):
        classify(selector, {"input": texts, "model": "another"})


def test_a_device_changes_no_score(device):
    pairs = [("What erupts?", row["title"]) for row in PAPERS[:5]]
    alone, batched = (CrossEncoder(selector_server.DEFAULT_MODEL, each) for each in ("cpu", device))
    batched._pairs_per_pass = 3
    assert batched.scores(pairs) == pytest.approx(alone.scores(pairs), rel=1e-3)


def test_a_model_without_a_trained_head_is_no_selector(tiny_model):
    with pytest.raises(ConfigError, match="no trained classifier"):
        selector_server.create_app(str(tiny_model), "cpu")


def test_through_both_real_services_an_expert_earns_much_and_a_wrong_policy_nothing(chat, data_dir, selector):
    overrides = settings(data_dir, f"recipe.selector_url={selector}")
    good, bad = (play(chat, policy, validation_tasks(overrides)[:4], *overrides)[0] for policy in (expert, off_topic))
    assert min(episode.reward for episode in good) > 0.9 and max(episode.reward for episode in bad) < -0.9


def test_an_expert_finds_the_real_answers(chat, real_data, selector, tmp_path):
    source = real_data / "paper_search"
    with gzip.open(source / "papers.jsonl.gz") as file:
        titles = {row["arxiv_id"]: row["title"] for row in map(json.loads, file)}
    overrides = settings(prepare(tmp_path, "--source", source, "--answerable"), f"recipe.selector_url={selector}")
    overrides += ["agent.max_steps=1", "recipe.search_top_k=1"]
    tasks = validation_tasks(overrides)
    known = {task.instruction: [titles[each] for each in task.ground_truth if each in titles][:2] for task in tasks}

    def knowing(prompt):
        request = prompt.rpartition("Request: ")[2].partition("<|im_end|>")[0]
        return "".join(tool_call("search", query=title) for title in known[request])

    labelled, _ = play(chat, knowing, tasks, *overrides, "recipe.reward=labels")
    assert len(tasks) == 30 and sum(each.reward for each in labelled) >= 0.9 * sum(map(len, known.values()))
    policies = knowing, lambda prompt: tool_call("search", query="compressed sensing")
    good, bad = (play(chat, policy, tasks[:8], *overrides)[0] for policy in policies)
    assert not any(each.error for each in bad)
    assert fmean(each.reward for each in good) > 1 and fmean(each.reward for each in bad) < 0.01
