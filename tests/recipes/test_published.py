"""The cluster profiles against the launch scripts of Agent-R1 and StepPO, and those scripts' own commands."""

import json

import pytest
import yaml

from agent_r1 import load_config
from agent_r1.config.keys import flatten
from agent_r1.episodes.flows import FlowFactory
from agent_r1.trainer.main_agent_ppo import main
from agent_r1.trainer.preflight import check_config
from tests.helpers.support import make_task

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
KEYS = {
    "model": "actor_rollout_ref.model.path",
    "gpus": "trainer.n_gpus_per_node",
    "tasks": "data.train_batch_size",
    "n": f"{ROLLOUT}.n",
    "mini": f"{ACTOR}.ppo_mini_batch_size",
    "prompt": "data.max_prompt_length",
    "reply": "data.max_response_length",
    "drop_long": "data.filter_overlong_prompts",
    "epochs": "trainer.total_epochs",
    "test": "trainer.test_freq",
    "save": "trainer.save_freq",
    "estimator": "algorithm.adv_estimator",
    "gamma": "algorithm.gamma",
    "loss": f"{ACTOR}.policy_loss.loss_mode",
    "mean": f"{ACTOR}.loss_agg_mode",
    "low": f"{ACTOR}.clip_ratio_low",
    "high": f"{ACTOR}.clip_ratio_high",
    "dual": f"{ACTOR}.clip_ratio_c",
    "kl_loss": f"{ACTOR}.use_kl_loss",
    "kl_loss_coef": f"{ACTOR}.kl_loss_coef",
    "kl_reward": "algorithm.use_kl_in_reward",
    "kl_reward_coef": "algorithm.kl_ctrl.kl_coef",
    "entropy": f"{ACTOR}.entropy_coeff",
    "lr": f"{ACTOR}.optim.lr",
    "critic_lr": "critic.optim.lr",
}
VERL_DEFAULTS = {
    "n": 1,
    "gamma": 1,
    "loss": "vanilla",
    "mean": "token-mean",
    "low": 0.2,
    "high": 0.2,
    "dual": 3,
    "kl_loss": False,
}
VERL_DEFAULTS |= {
    "kl_loss_coef": 0.001,
    "kl_reward": False,
    "kl_reward_coef": 0.001,
    "entropy": 0,
    "lr": 1e-6,
    "critic_lr": 1e-5,
}
QWEN_3B, QWEN_4B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen3-4B-Instruct-2507"
AGENTS = {"model": QWEN_4B, "gpus": 4, "mean": "seq-mean-token-mean", "save": 100}
NARROW = AGENTS | {"tasks": 128, "reply": 4096, "low": 3e-4, "high": 4e-4, "dual": 10}
RECIPES = {
    "hotpotqa": AGENTS
    | {"model": QWEN_3B, "tasks": 256, "prompt": 10240, "reply": 1024, "gamma": 0.99, "epochs": 5, "test": 10},
    "alfworld": NARROW | {"prompt": 8192, "epochs": 10, "test": 5, "save": 50},
    "webshop": NARROW | {"prompt": 8192, "epochs": 10, "test": 5},
    "paper_search": NARROW | {"prompt": 10240, "epochs": 20, "test": 20},
}
GSM8K = {
    "single": {"model": QWEN_3B, "tasks": 1024, "mini": 128, "prompt": 512, "reply": 1024, "test": 20},
    "tool": {"model": QWEN_4B, "tasks": 256, "mini": 32, "prompt": 4096, "reply": 2048, "test": 5},
}
ALGORITHMS = {
    "steppo": {"estimator": "gae", "loss": "gspo", "kl_loss": True},
    "ppo": {"estimator": "token_gae", "kl_loss": True},
    "grpo": {"estimator": "grpo", "n": 8, "kl_loss": True},
    "gspo": {"estimator": "grpo", "n": 8, "loss": "gspo", "kl_loss": True},
    "gigpo": {"estimator": "gigpo", "n": 8, "kl_loss": True},
    "rloo": {"estimator": "rloo", "n": 8, "kl_reward": True},
    "reinforce_plus_plus": {"estimator": "reinforce_plus_plus", "n": 8, "kl_reward": True},
}
SCRIPTS = [(recipe, algorithm, None) for recipe in RECIPES for algorithm in ALGORITHMS]
SCRIPTS += [("gsm8k", "grpo", mode) for mode in GSM8K]


def published(recipe, algorithm, mode):
    values = VERL_DEFAULTS | {"drop_long": True} | ALGORITHMS[algorithm]
    if mode:
        return values | {"gpus": 2, "n": 5, "epochs": 15, "save": -1} | GSM8K[mode]
    values |= RECIPES[recipe]
    values["tasks"] = values["mini"] = values["tasks"] // values["n"]
    return values | ({"kl_loss": False} if recipe == "hotpotqa" and algorithm in ("ppo", "steppo", "grpo") else {})


def differences(recipe, algorithm):
    """Each is in the recipe's README."""
    if recipe == "gsm8k":
        return {"save": 25}
    discount = {"gamma": {"gigpo": 0.95, "steppo": RECIPES[recipe].get("gamma", 1)}.get(algorithm, 1)}
    if recipe == "hotpotqa":
        return discount | {"model": QWEN_4B}
    return discount | ({} if algorithm in ("gspo", "steppo") else {"low": 0.2, "high": 0.2})


def resolved(config):
    flat = flatten(config.model_dump())
    values = {name: flat[key] for name, key in KEYS.items()}
    low, high = (3e-4, 4e-4) if values["loss"] == "gspo" else (0.2, 0.2)
    return values | {"low": values["low"] or low, "high": values["high"] or high}


def cluster(*overrides):
    return load_config(["profile=cluster", *overrides])


@pytest.mark.parametrize(("recipe", "algorithm", "mode"), SCRIPTS)
def test_the_cluster_profile_holds_the_published_settings(recipe, algorithm, mode):
    config = cluster(f"recipe={recipe}", f"algorithm={algorithm}", *([f"recipe.mode={mode}"] if mode else []))
    assert resolved(config) == published(recipe, algorithm, mode) | differences(recipe, algorithm)
    assert config.actor_rollout_ref.actor.ppo_mini_batch_unit == ("tasks" if mode == "single" else "steps")


@pytest.mark.parametrize(("number", "script"), list(enumerate(SCRIPTS)), ids=str)
def test_a_published_command_builds_its_flow_and_means_what_it_meant(real_data, number, script, tmp_path, monkeypatch):
    recipe, algorithm, mode = script
    line = json.loads((real_data / "published_overrides.jsonl").read_text().splitlines()[number])
    stated = dict(each.lstrip("+").split("=", 1) for each in line["overrides"])
    read = {name: yaml.safe_load(stated[key].replace("e-", ".0e-")) for name, key in KEYS.items() if key in stated}
    read["model"] = stated[KEYS["model"]]
    assert VERL_DEFAULTS | read == published(*script)

    monkeypatch.chdir(tmp_path)
    for folder in ("recipe/", "recipes/"):
        config = cluster(*(each.replace("recipe/", folder) for each in line["overrides"]), f"recipe={recipe}")
        assert resolved(config) == published(*script)
        assert (config.algorithm.name, config.recipe.get("mode")) == (algorithm, mode)
        assert config.actor_rollout_ref.actor.ppo_mini_batch_unit == ("tasks" if mode == "single" else "steps")
    check_config(config, print)
    flow = FlowFactory(config.actor_rollout_ref.rollout.agent).build(make_task())
    expected = {"single": "SingleStepAgentFlow", "tool": "AgentEnvLoop"}.get(mode, f"{recipe}AgentFlow")
    assert type(flow).__name__.lower() == expected.replace("_", "").lower()


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ("recipe=countdown", ("Qwen/Qwen2.5-7B-Instruct", 8, 32, 4, None)),
        ("recipe=gsm8k algorithm=steppo", (QWEN_3B, 2, 1024, 1, 128)),
        ("recipe=gsm8k algorithm=steppo recipe.mode=tool", (QWEN_4B, 2, 256, 1, 32)),
        ("recipe=gsm8k algorithm=reinforce recipe.mode=tool", (QWEN_4B, 2, 128, 8, None)),
        ("recipe=alfworld algorithm=reinforce", (QWEN_4B, 4, 16, 8, None)),
        ("recipe=alfworld data.train_batch_size=4", (QWEN_4B, 4, 4, 8, 4)),
    ],
)
def test_the_other_cluster_runs_have_their_sizes_and_pass_the_checks(overrides, sizes, capsys):
    values = resolved(cluster(*overrides.split()))
    assert tuple(values[name] for name in ("model", "gpus", "tasks", "n", "mini")) == sizes
    assert main(["profile=cluster", *overrides.split(), "--dry-run"]) == 0
    shown = capsys.readouterr()
    assert "backend: verl" in shown.out and not shown.err


@pytest.mark.parametrize("recipe", [*RECIPES, "gsm8k recipe.mode=tool"])
@pytest.mark.parametrize("algorithm", ["algorithm=steppo", "algorithm.adv_estimator=grpo"])
def test_a_size_of_ones_own_counts_tasks_unless_told_otherwise(recipe, algorithm, tmp_path):
    command, size = [*f"recipe={recipe}".split(), algorithm], f"{ACTOR}.ppo_mini_batch_size"
    (tmp_path / "stored.yaml").write_text(f"{size}: 4")
    configs = [cluster(*command, f"{size}=4"), load_config(["profile=cluster", *command], tmp_path / "stored.yaml")]
    configs.append(cluster(*command, f"{size}=4", f"{ACTOR}.ppo_mini_batch_unit=steps"))
    assert [config.actor_rollout_ref.actor.ppo_mini_batch_unit for config in configs] == ["tasks", "tasks", "steps"]


def test_a_kl_coefficient_of_ones_own_acts_where_the_published_script_has_no_kl():
    assert resolved(cluster("recipe=hotpotqa", "algorithm=grpo", f"{ACTOR}.kl_loss_coef=0.01"))["kl_loss"]
