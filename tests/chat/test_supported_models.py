"""Each row of the manual's table of models."""

import re

import pytest

from agent_r1.engine.architecture import enable_tree
from tests.helpers import families, formats
from tests.helpers.support import ROOT

TABLE = (ROOT / "docs/models.md").read_text().split("## ")[1]
ROWS = re.findall(r"^\| (.+?) \| (.+?) \| (.+?) \|$", TABLE, re.MULTILINE)[1:]
SHAPED_LIKE = {"Qwen3.6": "Qwen3.6 MoE", "DeepSeek V3.1": "DeepSeek V3", "SmolLM2": "Llama 3.1"}
WRITES_LIKE = {"Mistral 3": "Mistral"}


def test_every_tested_template_is_listed():
    assert {row[0] for row in ROWS} >= formats.FAMILIES.keys()


@pytest.mark.parametrize(("family", "calls", "sharing"), ROWS)
def test_a_row(stock_template, family, calls, sharing):
    if calls != "not tested":
        described = formats.family_format(stock_template, WRITES_LIKE.get(family, family)).describe()
        name, _, taught = calls.partition(", ")
        assert described == f"{name} ({'taught in the system message' if taught else 'from the chat template'})"
    if sharing != "not tested":
        model = families.FAMILIES[SHAPED_LIKE.get(family, family)].make()
        assert sharing == ("chains" if enable_tree(model, 64) else "tree")
