"""Nested variants and `unless_given`, in a recipe and in a --conf file."""

import pytest

from agent_r1 import AgentR1Error, load_config
from agent_r1.config.recipe import read_recipe
from agent_r1.recipe_path import BUILT_IN_RECIPES

NESTED = """
variants:
  - when: {profile: cpu}
    trainer.seed: 1
    actor.kl_loss_coef: 0.5
    variants:
      - when: {algorithm.name: [ppo, rloo]}
        trainer.seed: 2
        variants:
          - unless_given: [actor.kl_loss_coef, actor.ppo_mini_batch_size]
            trainer.seed: 3
  - when: {data.train_batch_size: 7}
    trainer.seed: 4
"""


@pytest.fixture(params=["recipe", "conf"])
def load(request, tmp_path, monkeypatch):
    (path := tmp_path / "mine/base.yaml").parent.mkdir()
    monkeypatch.setenv("AGENT_R1_RECIPES", str(tmp_path))

    def load(text, *overrides):
        path.write_text(text)
        if request.param == "recipe":
            return load_config(["profile=cpu", "recipe=mine", *overrides])
        return load_config(["profile=cpu", *overrides], path)

    return load


@pytest.mark.parametrize(
    ("overrides", "seed"),
    [
        ("", 1),
        ("profile=gpu algorithm=ppo", 0),
        ("algorithm=ppo", 3),
        ("algorithm=ppo actor.kl_loss_coef=0", 2),
        ("algorithm=ppo actor.ppo_mini_batch_size=null", 3),
        ("algorithm=ppo data.train_batch_size=7", 4),
        ("algorithm=ppo trainer.seed=5", 5),
    ],
)
def test_blocks_apply_from_top_to_bottom_and_only_inside_one_that_applies(load, overrides, seed):
    assert load(NESTED, *overrides.split()).trainer.seed == seed


def test_when_can_match_null(load):
    text = "variants: [{when: {actor.ppo_mini_batch_size: null}, trainer.seed: 1}]"
    assert (load(text).trainer.seed, load(text, "actor.ppo_mini_batch_size=2").trainer.seed) == (1, 0)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("{trainer.seed: 1}", "base.yaml: `variants` must be"),
        ("{unless_given: trainer.seed}", "base.yaml: `unless_given` must be a list"),
        ("{unless_given: [trainer.sed]}", "Did you mean 'trainer.seed'"),
        ("{when: {profil: cpu}}", "Did you mean 'profile'"),
        ("{when: {profile: gpu}, trainer.sed: 1}", "Did you mean 'trainer.seed'"),
    ],
)
def test_a_mistake_shows_even_in_a_block_that_does_not_apply(load, block, message):
    with pytest.raises(AgentR1Error, match=message):
        load(f"variants: [{{when: {{profile: gpu}}, variants: [{block}]}}]")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in BUILT_IN_RECIPES.glob("*/base.yaml")))
def test_a_built_in_recipe_has_one_block_for_a_profile_and_matches_no_null(name):
    def conditions(variants):
        return [each for variant in variants for each in (variant.when, *conditions(variant.variants))]

    variants = read_recipe(name).variants
    blocks = [variant.when for variant in variants if "profile" in variant.when]
    assert blocks == [when for when in conditions(variants) if "profile" in when]
    assert all(len(when) == 1 and blocks.count(when) == 1 for when in blocks)
    assert not any(None in when.values() for when in conditions(variants))
