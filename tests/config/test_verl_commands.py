"""Keys and rows that were written for verl or Agent-R1."""

import json

import pytest

from agent_r1 import AgentR1Error, load_config, train
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.flows import FlowFactory
from agent_r1.flow.tools import TOOLS
from agent_r1.runs.naming import run_directory
from agent_r1.trainer.preflight import check_config
from recipes.gsm8k.tool import CalcGsm8kReward
from tests.helpers.support import ROOT, configure, make_task, play, read_metrics, tool_call, write_jsonl

GSPO = "actor.policy_loss.loss_mode=gspo"
CHATTER = {"env_type": "tests.helpers.agents:Chatter"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("gae", ("ppo", "gae", "vanilla", 1)),
        (f"gae {GSPO}", ("steppo", "gae", "gspo", 1)),
        ("token_gae rollout.n=4", ("ppo", "token_gae", "vanilla", 4)),
        (f"grpo {GSPO}", ("gspo", "grpo", "gspo", 8)),
        ("reinforce", ("reinforce", "reinforce", "vanilla", 8)),
        ("gigpo", ("gigpo", "gigpo", "vanilla", 8)),
        ("gae algorithm=grpo", ("grpo", "gae", "vanilla", 8)),
        ("gae algorithm.name=mine", ("mine", "gae", "vanilla", 8)),
    ],
)
def test_an_estimator_alone_names_the_algorithm(overrides, expected):
    config = configure(*f"algorithm.adv_estimator={overrides}".split())
    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    assert (algorithm.name, algorithm.adv_estimator, actor.policy_loss.loss_mode) == expected[:3]
    assert config.actor_rollout_ref.rollout.n == expected[3]
    assert (algorithm.gamma, actor.use_kl_loss, algorithm.use_kl_in_reward) == (1, True, False)


def test_a_run_that_was_stored_as_grpo_is_found_and_resumed(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [*tiny_run, "trainer.default_local_dir=null", "algorithm.adv_estimator=rloo"]
    assert "-rloo-" in run_directory(configure(*command)).name
    older = train(configure(*command, "algorithm.name=grpo", "trainer.total_training_steps=1"))
    assert train(configure(*command)) == older != run_directory(configure(*command, "algorithm=rloo"))
    assert [line["step"] for line in read_metrics(older)] == [0, 1, 2] and not (older / "previous").exists()


def test_a_command_in_verls_style_is_told_that_its_mini_batch_counts_tasks():
    def is_told(*overrides):
        notices = []
        check_config(configure("recipe=gsm8k", "actor.ppo_mini_batch_size=2", *overrides), notices.append)
        return any("ppo_mini_batch_unit=steps" in notice for notice in notices)

    theirs, steps = "algorithm.adv_estimator=grpo", "recipe.mode=tool"
    assert is_told(theirs, steps)
    assert not (is_told(theirs) or is_told(steps) or is_told(theirs, steps, "actor.ppo_mini_batch_unit=tasks"))


@pytest.mark.parametrize(("more", "bounds"), [([], (0.1, 0.1)), (["actor.clip_ratio_high=0.28"], (0.1, 0.28))])
def test_clip_ratio_sets_the_bounds_that_are_not_given(more, bounds):
    actor = configure(*more, "actor.clip_ratio=0.1").actor_rollout_ref.actor
    assert (actor.clip_ratio_low, actor.clip_ratio_high) == bounds


def test_keys_without_effect_are_named_and_change_nothing(caplog):
    idle = ["actor.use_dynamic_bsz=true", "critic.use_dynamic_bsz=true", "rollout.log_prob_use_dynamic_bsz=true"]
    assert configure(*idle) == configure()
    (record,) = caplog.records
    assert all(each.partition("=")[0] in record.message for each in idle)


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_function_gets_its_kwargs(chat, tmp_path, section, kind):
    path = tmp_path / "reward.py"
    path.write_text(f"{kind} scaled(solution_str, by, **rest):\n    return by['factor'] * len(solution_str)")
    command = [f"{section}.path={path}", f"{section}.name=scaled", f"+{section}.reward_kwargs.by.factor=0.5"]
    (episode,), _ = play(chat, ["abc"], [make_task()], *command)
    assert episode.reward == 1.5
    assert run_directory(configure(*command)) != run_directory(configure(*command, command[-1] + "1"))


def test_a_recipes_base_yaml_stands_for_its_flow_unless_it_lists_flows(tmp_path, monkeypatch):
    def loaded(folder):
        monkeypatch.chdir(folder)
        path = "actor_rollout_ref.rollout.agent.agent_flow_config_path=recipes/webshop/base.yaml"
        roles = load_config(["profile=cpu", "recipe=webshop", path]).actor_rollout_ref
        return roles.rollout.agent.agent_flow_config_path, roles.actor.ppo_mini_batch_unit

    assert loaded(ROOT) == loaded(tmp_path) == (None, "steps")
    (tmp_path / "recipes/webshop").mkdir(parents=True)
    (tmp_path / "recipes/webshop/base.yaml").write_text("- {name: webshop_agent, max_steps: 3}")
    assert loaded(tmp_path) == ("recipes/webshop/base.yaml", "tasks")


IN_ROWS = {"env_type": "tool", "tools": ["calc_gsm8k_reward"], "tool_format": "hermes", "tools_kwargs": {"a": 1}}


@pytest.mark.parametrize(
    ("columns", "override", "rewards"),
    [
        ({"agent_name": "single_turn_agent"}, "recipe.mode=tool", [0]),
        ({"agent_name": "tool_agent"}, "recipe.mode=tool", [0, 1]),
        ({"agent_name": "tool_agent"}, "recipe.mode=single", [0, 1]),
        ({}, "agent.default_agent_loop=tool_agent", [0, 1]),
        ({}, "agent.default_agent_flow=agent_env_loop", [0, 1]),
        ({"agent_name": "agent_env_loop", "env_kwargs": json.dumps(IN_ROWS)}, "recipe.mode=single", [0, 1]),
        ({"env_kwargs": json.dumps(IN_ROWS)}, "agent.default_agent_flow=agent_env_loop", [0, 1]),
    ],
)
def test_their_rows_are_played_by_the_flow_that_they_mean(chat, tmp_path, monkeypatch, columns, override, rewards):
    monkeypatch.setattr(TOOLS, "_entries", {"calc_gsm8k_reward": CalcGsm8kReward})
    row = {"prompt": [{"role": "user", "content": "48 + 24?"}], "reward_model": {"ground_truth": "72"}, **columns}
    path = write_jsonl(tmp_path / "rows.jsonl", [row])
    command = ["recipe=gsm8k", override, "data.max_prompt_length=4096"]
    tasks, _ = load_tasks(configure(*command, f"data.train_files={path}", f"data.val_files={path}"), print)
    (episode,), prompts = play(chat, [tool_call("calc_gsm8k_reward", answer="72"), "#### 72"], tasks, *command)
    assert [step.reward for step in episode.steps] == rewards
    assert ("Score: 1.0" in prompts[-1]) == (len(rewards) == 2)


def test_a_flow_of_ones_own_keeps_verls_name(chat, tmp_path):
    flows = [{"name": "tool_agent", "_target_": "agent_r1.AgentEnvLoop", "max_steps": 2, **CHATTER}]
    (tmp_path / "flows.yaml").write_text(json.dumps(flows))
    declared = f"agent.agent_flow_config_path={tmp_path / 'flows.yaml'}"
    (episode,), _ = play(chat, lambda prompt: "x", [make_task(agent_name="tool_agent")], declared, "recipe=countdown")
    assert len(episode.steps) == 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"agent_name": "tool_agent"}, "has no tools"),
        ({"agent_name": "agent_env_loop", "env_kwargs": {"env_type": None}}, "has no environment"),
        ({"agent_name": "agent_env_loop", "env_kwargs": {"env_type": "tol"}}, "Did you mean 'tool'"),
    ],
)
def test_one_row_that_cannot_be_played_is_refused_at_the_start(columns, message, monkeypatch):
    monkeypatch.setattr(TOOLS, "_entries", {})
    tasks = [make_task(**columns), make_task(agent_name="agent_env_loop", env_kwargs=CHATTER)]
    with pytest.raises(AgentR1Error, match=message):
        FlowFactory(configure().actor_rollout_ref.rollout.agent).check(tasks)
