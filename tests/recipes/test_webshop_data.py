"""Building a shop from WebShop's own files, and opening the release's."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from functools import cache

import pyarrow.parquet as pq
import pytest

from agent_r1 import cli
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import DataError
from recipes.webshop.data_preprocess import process_webshop
from recipes.webshop.data_preprocess.process_webshop import build, fetch
from recipes.webshop.env.full_catalog import Catalog
from recipes.webshop.env.goals import load_goals
from recipes.webshop.env.nouns import NounFinder
from recipes.webshop.env.products import read_product
from recipes.webshop.env.score import score_purchase
from recipes.webshop.env.server import create_app
from tests.helpers.modelscope import serve_release
from tests.helpers.support import configure
from tests.helpers.webshop import SHIRT, Shopper, needs_shop, raw_product, read_cases, read_documents, write_raw

pytestmark = needs_shop


@pytest.fixture(scope="module")
def sample(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    build(real_data / "webshop", folder)
    return folder


@pytest.fixture
def shop(tmp_path):
    build(write_raw(tmp_path / "raw"), tmp_path / "shop")
    return tmp_path / "shop"


def write_foreign_store(path, records):
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as store, store:
        store.executescript(
            "CREATE TABLE products (asin TEXT PRIMARY KEY, product_json); CREATE TABLE meta (key, value)"
        )
        store.executemany("INSERT INTO products VALUES (?, ?)", [(each["asin"], json.dumps(each)) for each in records])


def without_cap(instruction):
    return instruction.partition(", and price lower than")[0]


def test_products_and_their_indexed_text_are_those_of_the_original_loader(sample, real_data):
    catalog, documents = Catalog(sample), read_documents(real_data)
    assert len(catalog) == len(documents) == 800
    for document in documents:
        ours, theirs = catalog.product(document["id"]), document["product"]
        assert ours.searched_text.lower() == document["contents"]
        assert (ours.pricing, ours.options, ours.query) == (theirs["pricing"], theirs["options"], theirs["query"])
        assert (ours.attributes, ours.small_description) == (theirs["Attributes"], theirs["BulletPoints"])
        assert ours == read_product(theirs)


def test_goals_are_worded_as_the_originals_and_can_all_be_met(sample, real_data, tmp_path):
    build(real_data / "webshop", tmp_path, "human")
    synthetic, human, catalog = load_goals(sample / "goals.json"), load_goals(tmp_path / "goals.json"), Catalog(sample)
    assert (len(synthetic), len(human)) == (4975, 13)
    ours = {(goal.asin, without_cap(goal.instruction_text)): goal for goal in synthetic + human}
    for theirs in (case["goal"] for case in read_cases(real_data)):
        goal = ours[theirs["asin"], without_cap(theirs["instruction_text"])]
        options = theirs["goal_options"]
        assert goal.goal_options == (list(options.values()) if isinstance(options, dict) else options)
        assert goal.attributes == theirs["attributes"]
    nouns_of = cache(NounFinder())
    for goal in synthetic:
        product, chosen = catalog.product(goal.asin), dict(enumerate(goal.goal_options))
        price = product.price
        assert score_purchase(goal, product, price, chosen, nouns_of)["task_score"] == 1
        assert 10 < goal.price_upper - price <= 40 or (price >= 980 and goal.price_upper == 1e6)
    # The original shuffles with a fresh generator, whatever it drew for the caps.
    in_order = [document["id"] for document in read_documents(real_data) if "instructions" in document["product"]]
    random.Random(233).shuffle(in_order)
    assert [goal.asin for goal in human] == in_order


def test_a_second_build_gives_the_same_goals_and_splits(sample, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["dataset", "pull", "webshop", "--source", str(real_data / "webshop")]) == 0
    for name in ("goals.json", "train.parquet", "test.parquet"):
        assert (tmp_path / "data/webshop_full" / name).read_bytes() == (sample / name).read_bytes()
    train, test = load_tasks(configure("recipe=webshop", "recipe.prompt_style=short", "data.val_max_samples=-1"), print)
    kept = [task.ground_truth["goal_index"] for task in test + train]
    # Two training goals repeat the instruction of a test goal.
    assert kept == sorted(set(kept)) and (len(kept), kept[-1]) == (4973, 4974)
    assert not {task.instruction for task in test} & {task.instruction for task in train}
    assert (len(test), test[0].data_source) == (500, "webshop_small_test")


def test_the_release_is_pulled_without_its_lucene_index_and_opens_as_it_is(sample, real_data, tmp_path):
    write_foreign_store(tmp_path / "store", [document["product"] for document in read_documents(real_data)])
    goal = next(case["goal"] for case in read_cases(real_data) if case["goal"]["goal_options"] == ["120ml"])
    goal |= {"instruction": "hair mask", "instruction_attributes": goal["attributes"], "reward_mode": "webshop_full"}
    goals = [goal | {"goal_index": 0}, goal | {"goal_index": 1, "goal_options": [{"name": "color", "value": "120ml"}]}]
    files = {name: (sample / name).read_bytes() for name in ("train.parquet", "test.parquet")}
    files |= {"products.sqlite": (tmp_path / "store").read_bytes(), "goals.json": json.dumps(goals).encode()}
    offered = {f"webshop_full/{name}": data for name, data in (files | {"lucene_index/_0.cfs": b"java"}).items()}
    with serve_release(offered, tmp_path / "sdk") as release:
        fetch(tmp_path / "shop")
    assert len(release.downloads) == 4
    client = create_app(str(tmp_path / "shop")).test_client()
    for index in (0, 1):
        shopper = Shopper(client, index)
        assert shopper.info["instruction"] == goal["instruction_text"]
        shopper.do(f"search[{goal['name']}]", f"click[{goal['asin']}]", "click[120ml]", "click[Buy Now]")
        assert shopper.info["success"]
    assert all((tmp_path / "shop" / name).read_bytes() == data for name, data in files.items())
    with pytest.raises(DataError, match="holds the release's shop"):
        build(real_data / "webshop", tmp_path / "shop")
    with pytest.raises(DataError, match="built with --source"):
        fetch(sample)


def test_a_replaced_store_is_indexed_again_and_checked(shop):
    write_foreign_store(shop / "products.sqlite", [raw_product("B1", "Zebra", attributes=[])])
    assert Catalog(shop).search("zebra lamp", 5) == ["B1"]
    with pytest.raises(DataError, match="goals.json asks for 'B0.*products.sqlite lacks"):
        create_app(str(shop))
    for record, complaint in ((raw_product("B1", "Zebra"), "field 'attributes'"), ({"asin": "B1"}, "B1: .* no 'name'")):
        write_foreign_store(shop / "products.sqlite", [record])
        with pytest.raises(DataError, match=complaint):
            Catalog(shop)
    (shop / "products.sqlite").write_text("a page that says: not found" * 10)
    with pytest.raises(DataError, match="products.sqlite cannot be read"):
        Catalog(shop)


def test_data_of_another_version_is_refused(shop):
    with closing(sqlite3.connect(shop / "products.sqlite")) as store, store:
        store.execute("UPDATE meta SET value = 2")
    with pytest.raises(DataError, match="Another version"):
        Catalog(shop)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"agent_r1_format": 2}, "another version"),
        ({"goal_index": 7}, "count up from 0"),
        ({"name": None}, "lacks name"),
        ({"price_upper": "cheap"}, "positive number"),
        ({"attributes": []}, "at least one"),
        ({"goal_options": [{"size": "large"}]}, "must be text"),
    ],
)
def test_a_bad_goal_is_named(shop, change, complaint):
    first, second = json.loads((shop / "goals.json").read_text())
    (shop / "goals.json").write_text(json.dumps([first, second | change]))
    with pytest.raises(DataError, match=f"goals.json, row 2: .*{complaint}"):
        load_goals(shop / "goals.json")


def test_what_the_original_drops_is_dropped(tmp_path):
    odd = [raw_product(asin, "Zebra") for asin in (SHIRT, "nan", "B0123456789")]
    build(write_raw(tmp_path / "raw", [*odd, raw_product("B1", "Zebra \ud800", pricing=None)]), tmp_path)
    catalog = Catalog(tmp_path)
    assert catalog.search("zebra", 5) == ["B1"] and catalog.product("B1").price == 100
    assert pq.read_table(tmp_path / "test.parquet")["data_source"].to_pylist() == ["webshop_full_test"]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("items_shuffle", None, "holds no items_shuffle.json"),
        ("items_ins_v2", None, "has no items_ins_v2.json"),
        ("items_human_ins", None, "--goals synthetic"),
        ("items_shuffle", json.dumps([{"name": "x"}]), "row 1: the product has no 'asin'"),
        ("items_shuffle", json.dumps([raw_product("B1", "x", pricing="$12,99")]), "row 1: 'pricing'"),
        ("items_shuffle", json.dumps([raw_product("B1", "x", customization_options=[1])]), "row 1: 'customization"),
        ("items_ins_v2", '{"B1": {"attributes": ["a"]}}', "attributes for no product"),
        ("items_ins_v2", '{"B1": {}, "B2": {', "cannot be read after B1"),
        ("items_ins_v2", "[]", "has no entries"),
        ("items_human_ins", '{"B1": 3}', "B1: the value is 3"),
        ("items_human_ins", json.dumps({SHIRT: [{"instruction": "x"}]}), f"{SHIRT}: each entry needs"),
        ("items_human_ins", '{"B1": []}', "gives 0 goals"),
    ],
)
def test_bad_raw_files_are_named_and_leave_the_earlier_shop(shop, tmp_path, name, content, complaint):
    before = {path: path.read_bytes() for path in shop.rglob("*") if path.is_file()}
    path = tmp_path / f"raw/{name}.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(DataError, match=complaint):
        build(tmp_path / "raw", shop)
    assert {path: path.read_bytes() for path in shop.rglob("*") if path.is_file()} == before


def test_too_many_goals_are_refused(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(process_webshop, "MAX_GOALS", 50)
    with pytest.raises(DataError, match="over 50 goals"):
        build(real_data / "webshop", tmp_path)


def test_a_run_without_data_names_the_command(shop):
    shutil.rmtree(shop)
    with pytest.raises(DataError, match=r"(?s)train.parquet is missing.*dataset pull webshop --local_save_dir"):
        load_tasks(configure("recipe=webshop", "recipe.prompt_style=short", f"recipe.data_dir={shop}"), print)
