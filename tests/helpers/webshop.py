"""A made-up catalogue in WebShop's raw layout, and the real sample."""

import gzip
import json
from importlib.util import find_spec

import pytest

needs_shop = pytest.mark.skipif(
    not all(map(find_spec, ("spacy", "thefuzz", "tantivy", "en_core_web_sm"))),
    reason="the webshop extra and spaCy's model are installed by scripts/test.sh",
)
SHIRT, LAMP = "B00000SHRT", "B000LAMP00"


def raw_product(asin, name, **fields):
    usual = {"full_description": "", "small_description": "", "pricing": "$5.00", "customization_options": ""}
    places = {"category": "home", "query": "Lamps ", "product_category": "Home › Lighting"}
    return {"asin": asin, "name": name, "brand": "unused", **usual, **places, **fields}


def choices(*values):
    return [{"value": value, "image": None} for value in values]


def instruction(wording, attributes, options=()):
    return {"instruction": wording, "instruction_attributes": attributes, "instruction_options": list(options)}


def write_raw(folder, more_products=()):
    """A shirt with options, and 23 lamps that tie in any search."""
    options = {"Color": choices(" Black/White", "Red [new]"), "Size": choices("1", "Large"), "Count": choices("1", "2")}
    shirt = raw_product(
        SHIRT,
        "Cotton Shirt for Men",
        full_description="Machine wash only.",
        small_description=["Soft.", "Slim fit."],
        pricing="$19.99 - $1,027.99",
        customization_options=options | {"Style": None},
        query="shirts",
        product_category="Clothing › Men",
    )
    products = [shirt, *(raw_product(f"B000LAMP{number:02d}", "Desk Lamp") for number in range(23)), *more_products]
    human = {
        SHIRT: [instruction("a large red shirt.", ["machine wash"], ["red", "large"]), instruction("any", [])],
        LAMP: [instruction("a bright lamp", ["very bright"])],
    }
    attributes = {SHIRT: {"attributes": ["slim fit"]}, LAMP: {"attributes": ["very bright"]}}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (("items_shuffle", products), ("items_ins_v2", attributes), ("items_human_ins", human)):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def read_documents(real_data):
    """The sample as WebShop's own loader left it."""
    with gzip.open(real_data / "webshop/documents.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def read_cases(real_data):
    """Purchases that the original's get_reward scored."""
    return [json.loads(line) for line in (real_data / "webshop/reward_cases.jsonl").read_text().splitlines()]


class Shopper:
    def __init__(self, client, goal_index):
        self.client, self.goal_index = client, goal_index
        self.reply = client.post("/reset", json={"goal_index": goal_index}).json

    def do(self, *actions):
        for action in actions:
            body = {"goal_index": self.goal_index, "env_state": self.reply["env_state"], "action": action}
            response = self.client.post("/step", json=body)
            assert response.status_code == 200, (body, response.json)
            self.reply = response.json
        return self

    page = property(lambda self: self.reply["observation"])
    info = property(lambda self: self.reply["info"])
    state = property(lambda self: self.reply["env_state"])
    actions = property(lambda self: self.info["available_actions"])
