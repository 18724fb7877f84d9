"""The shop's pages, actions and score, through its routes."""

import json
import os
import random
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from agent_r1.errors import ConfigError
from recipes.webshop.data_preprocess.process_webshop import build
from recipes.webshop.env import nouns
from recipes.webshop.env.goals import load_goals, read_goal
from recipes.webshop.env.products import read_product
from recipes.webshop.env.score import score_purchase
from recipes.webshop.env.server import create_app
from recipes.webshop.env.shop import parse_action
from tests.helpers.support import ROOT
from tests.helpers.webshop import LAMP, SHIRT, Shopper, needs_shop, read_cases, read_documents, write_raw

pytestmark = needs_shop
OPEN_SHIRT = ("search[shirt]", f"click[{SHIRT}]")
PIECES = ["search", "click", "[", "]", "[", "]", " ", "\n", "\0", "İ", "ſ", "lamp", "Buy Now", "'", '"', "*", ":", "\\"]
ODD_VALUES = [None, True, -1, 0, 2, 10**30, 1.5, float("nan"), "", "\ud800", "x" * 2000, [], {}, {"size": "large"}]
ODD_VALUES += [{"size": 1}, [[]], "home", "search_results", "item", "subpage", "done", "Features", SHIRT, "' OR 1 --"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shop")
    build(write_raw(root / "raw"), root / "shop")
    return root / "shop"


@pytest.fixture(scope="module")
def client(folder):
    return create_app(str(folder)).test_client()


@pytest.fixture
def shopper(client, folder):
    return Shopper(client, [goal.asin for goal in load_goals(folder / "goals.json")].index(SHIRT))


@pytest.mark.parametrize("with_spacy", [True, False], ids=["spacy", "recorded nouns"])
def test_the_score_is_the_originals_in_all_400_cases(real_data, with_spacy):
    products = {document["id"]: read_product(document["product"]) for document in read_documents(real_data)}
    cases, finder = read_cases(real_data), with_spacy and nouns.NounFinder()
    assert len(cases) == 400
    for case in cases:
        goal, product = read_goal(case["goal"]), products[case["purchased_asin"]]
        recorded = {goal.name: case["goal_nouns"], product.name: case["purchased_nouns"]}
        parts = score_purchase(goal, product, case["price"], case["options"], finder or recorded.get)
        expected = {key: value for key, value in case["info"].items() if not key.startswith("w_")}
        assert parts == pytest.approx(expected | {"task_score": case["reward"]}, abs=1e-12)


@pytest.mark.parametrize(("package", "remedy"), [("en_core_web_sm", "-m spacy download"), ("thefuzz", "pip install")])
def test_a_missing_dependency_stops_the_server(folder, monkeypatch, package, remedy):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=remedy):
        create_app(str(folder))


def test_results_are_paged_and_an_item_leads_back_to_its_page(shopper):
    assert shopper.actions == ["search[<words>]"] and shopper.info["asin"] == SHIRT
    assert re.fullmatch(r"a large red shirt, and price lower than [345]0.00 dollars", shopper.info["instruction"])
    shopper.do("SEARCH[ Lamps ]")
    lamps = [f"click[B000LAMP{number:02d}]" for number in range(23)]
    assert shopper.actions == [*lamps[:10], "click[Back to Search]", "click[Next >]"]
    assert f"Page 1 (Total results: 23)\n[{LAMP}] Desk Lamp | $5.00" in shopper.page
    last_page = shopper.do("click[next >]", "click[Next >]").page
    assert shopper.actions == [*lamps[20:], "click[Back to Search]", "click[< Prev]"]
    assert shopper.do("click[b000lamp21]", "click[< Prev]").page == last_page
    assert "Page 2" in shopper.do("click[< Prev]").page
    assert shopper.do("click[Back to Search]").state["page_type"] == "home"
    assert shopper.do("search[zebra]").actions == ["click[Back to Search]"]


def test_options_last_through_subpages_but_not_through_the_results(shopper):
    item = shopper.do(*OPEN_SHIRT, "click[Black  |  White]", "click[red [new]]", "click[large]").page
    assert "Price: $19.99 to $1027.99" in item and "color: [black | white] [red [new]]" in item
    for name, content in (("Description", "Machine wash only."), ("Features", "- Slim fit."), ("Reviews", "None.")):
        for back in ("click[< Prev]", "click[Back to Item]"):
            assert shopper.do(f"click[{name}]").page.endswith(content)
            assert shopper.do(back).page == item
    assert shopper.state["selected_options"] == {"color": "red [new]", "size": "large"}
    assert shopper.do("click[< Prev]", OPEN_SHIRT[1]).state["selected_options"] == {}
    assert shopper.do("click[1]", "click[1]").state["selected_options"] == {"size": "1", "count": "1"}


@pytest.mark.parametrize(
    ("actions", "score"),
    [
        ([*OPEN_SHIRT, "click[large]", "click[red [new]]"], 1),
        ([*OPEN_SHIRT, "click[large]", "click[black | white]"], 3 / 4),
        (OPEN_SHIRT, 2 / 4),
        (["search[lamp]", f"click[{LAMP}]"], 0),
    ],
)
def test_a_purchase_ends_the_visit_with_its_score(shopper, actions, score):
    assert shopper.do(*actions).reply["reward"] == 0 and not shopper.reply["done"]
    reply = shopper.do("click[Buy Now]").reply
    assert (reply["done"], reply["info"]["task_score"], shopper.actions) == (True, score, [])
    assert reply["reward"] == reply["info"]["success"] == (score == 1)


@pytest.mark.parametrize(
    ("path", "hidden"),
    [
        ([], [SHIRT, "Buy Now", "Back to Search", "Search"]),
        (["search[lamp]"], [SHIRT, "B000LAMP10", "< Prev", "Buy Now", "Description"]),
        (OPEN_SHIRT, [LAMP, SHIRT, "Next >", "Attributes", "blue", "Back to Item"]),
        ([*OPEN_SHIRT, "click[Features]"], ["Buy Now", "large", "Description"]),
    ],
)
def test_only_what_the_page_shows_can_be_clicked(shopper, path, hidden):
    page = shopper.do(*path).page
    for label in hidden:
        assert shopper.do(f"click[{label}]").info["error"] == "click_target_not_available"
        assert shopper.page == page
    for action in ("", "buy", "click[]", "search[ ]", "think[x]", "search[a", "click[1] now", f"search[{'a' * 1000}]"):
        assert shopper.do(action).info["error"] == "invalid_action_format" and shopper.page == page


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"goal_index": 2}, "goals are 0 to 1"),
        ({"goal_index": -1}, "goal_index"),
        ({"goal_index": True}, "goal_index"),
        ({"action": None}, "action"),
        ({"action": "a" * 70_000}, "over 65536 bytes"),
        ({"env_state": {}}, "env_state.page_type"),
        ({"env_state": {"page_type": "done", "asin": SHIRT}}, "episode is over"),
        ({"env_state": {"page_type": "item", "asin": "B0"}}, "no product 'B0'"),
        ({"env_state": {"page_type": "item", "asin": LAMP, "selected_options": {"color": "red"}}}, "no option"),
        ({"env_state": {"page_type": "subpage", "asin": LAMP}}, "subpage must be given"),
        ({"env_state": {"page_type": "search_results", "query": "lamp", "page_num": 4}}, "past the last page"),
    ],
)
def test_a_bad_request_gets_400_and_the_reason(client, change, complaint):
    body = {"goal_index": 0, "env_state": {"page_type": "home"}, "action": "click[Buy Now]"}
    response = client.post("/step", json=body | change)
    assert response.status_code == 400 and complaint in response.json["error"]


@pytest.mark.parametrize("route", ["/reset", "/step"])
@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{}", b"null", b"\xff", b"[" * 50_000, b'{"goal_index": 1e999}'], ids=len
)
def test_a_body_that_is_no_request_gets_400(client, route, body):
    assert client.post(route, data=body).status_code == 400


def test_any_text_parses_or_is_refused():
    rng = random.Random(0)
    for _ in range(20_000):
        inner = "".join(rng.choices(PIECES, k=rng.randint(0, 6)))
        action = rng.choice([inner, f"click[{inner}]", f" Search [{inner}]\n"])
        if parsed := parse_action(action):
            assert parse_action("{}[{}]".format(*parsed)) == parsed
        assert parsed or action == inner or not inner.strip()


def test_random_walks_and_damaged_requests_never_give_500(client):
    rng, statuses, seen = random.Random(0), set(), set()
    shopper = Shopper(client, 0)
    for _ in range(1200):
        noise = "".join(rng.choices(PIECES, k=rng.choice([1, 4, 200])))
        searches = ["search[shirt]", "search[lamp]", f"search[{noise}]", f"search[{'İ' * 990}]", noise]
        action = rng.choice(shopper.actions if rng.random() < 0.8 else searches)
        body = {"goal_index": 0, "env_state": dict(shopper.state), "action": action}
        part = rng.choice([body, body["env_state"], body["env_state"]])
        part[rng.choice([*part, "extra"])] = rng.choice(ODD_VALUES)
        statuses.add(client.post("/step", data=json.dumps(body)).status_code)
        offered = action in shopper.actions
        shopper.do(action)
        assert not (offered and "error" in shopper.info)
        assert all(label[5:] in shopper.page for label in shopper.actions if label.startswith("click"))
        seen.add(shopper.state["page_type"])
        shopper = Shopper(client, 0) if shopper.reply["done"] else shopper
    assert statuses == {200, 400} and len(seen) == 5


def test_the_script_serves_on_loopback(folder):
    command = ["bash", ROOT / "recipes/webshop/env/run_env_server.sh", "--data_dir", folder, "--port", "0"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            health = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"))
        finally:
            server.kill()
    sizes = {"num_products": 24, "num_goals": 2, "search_top_k": 50}
    assert health == {"status": "ok", "pid": server.pid, "dataset_mode": "full", **sizes}
