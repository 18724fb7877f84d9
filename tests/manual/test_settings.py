"""The manual's tables of settings and algorithms say what the program does."""

import re

import pytest
import yaml

from agent_r1.config.keys import ALIASES, OPEN_SECTIONS, flatten, in_full
from agent_r1.config.schema import Config
from tests.helpers.support import ROOT, configure

MANUAL = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
DEFAULTS = flatten(Config().model_dump(mode="json"))


def rows_under(header):
    """The match of each table's first header cell, with the cells of each of its rows."""
    for table in re.finditer(rf"^\| {header} \|.*\n\|-.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE):
        for row in table.groups()[-1].splitlines():
            yield table, [cell.strip() for cell in row.strip("|").split(" |")]


def names_in(text):
    return re.findall(r"`([\w.*]+)[`=]", text)


TABLED = {
    f"{table[1]}.{name}": cells for table, cells in rows_under("Under `([\\w.]+)`") for name in names_in(cells[0])
}


def test_every_key_is_in_the_manual_by_its_whole_name():
    documented = {*TABLED, *map(in_full, names_in(MANUAL))}
    assert [key for key in [*DEFAULTS, *ALIASES] if key not in documented] == []
    assert [section for section in OPEN_SECTIONS if f"{section}*" not in documented] == []


def test_every_key_in_a_table_exists_and_has_the_default_beside_it():
    assert [key for key in TABLED if key not in {*DEFAULTS, *ALIASES} and key[:-1] not in OPEN_SECTIONS] == []
    stated = {
        key: yaml.safe_load(cells[1].strip("`"))
        for key, cells in TABLED.items()
        if key in DEFAULTS and len(names_in(cells[0])) == 1 and re.fullmatch(r"`[^`]+`|[-\d.]+|true|false", cells[1])
    }
    assert len(stated) > 60 and stated == {key: DEFAULTS[key] for key in stated}


@pytest.mark.parametrize("cells", [cells for _, cells in rows_under("`algorithm=`")], ids=lambda cells: cells[0])
def test_each_algorithm_is_what_its_row_says(cells):
    name, estimator, loss, _, rollouts, kl = (cell.strip("`") for cell in cells)
    for recipe in ("countdown", "gsm8k", "null"):
        config = configure(f"algorithm={name}", f"recipe={recipe}")
        actor = config.actor_rollout_ref.actor
        assert (config.algorithm.adv_estimator, actor.policy_loss.loss_mode) == (estimator, loss)
    assert (actor.use_kl_loss, config.algorithm.use_kl_in_reward) == (kl == "in the loss", kl == "in the reward")
    assert config.actor_rollout_ref.rollout.n == int(rollouts)
