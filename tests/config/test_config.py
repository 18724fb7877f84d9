import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from agent_r1 import AgentR1Error, load_config, train
from agent_r1.backends.local import learners
from agent_r1.config.keys import ignored_keys
from agent_r1.config.schema import Config
from agent_r1.runs.naming import run_directory
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers.support import ROOT, configure, expand

VERL_STYLE = """
algorithm.adv_estimator=gigpo algorithm.gamma=0.99 algorithm.norm_adv_by_std_in_grpo=True
algorithm.use_kl_in_reward=False algorithm.kl_penalty=kl algorithm.kl_ctrl.kl_coef=0.001
++algorithm.gigpo.step_advantage_w=1.0 ++algorithm.gigpo.mode=mean_norm data.train_files=[a.parquet,b.parquet]
data.val_files=c.parquet data.truncation='error' data.return_raw_chat=True model.use_remove_padding=True
actor.optim.lr=1e-6 actor.ppo_micro_batch_size_per_gpu=4 actor.fsdp_config.param_offload=True rollout.name=vllm
rollout.prompt_length=300 rollout.gpu_memory_utilization=0.6 agent.num_workers=4 rollout.trace.token2text=True
actor_rollout_ref.ref.fsdp_config.param_offload=True critic.enable=False
critic.model.fsdp_config.optimizer_offload=False reward_model.enable=False trainer.logger=["console"]
trainer.max_critic_ckpt_to_keep=3 +verl.any.thing=1
"""


def test_the_keys_that_verl_users_type_load():
    config = configure(*VERL_STYLE.split())
    assert (config.algorithm.gigpo.mode, config.data.val_files) == ("mean_norm", ["c.parquet"])
    assert (config.data.max_prompt_length, config.trainer.max_actor_ckpt_to_keep) == (300, 3)
    ignored = ignored_keys(config)
    assert len(ignored) == 11 and {"verl.any.thing", "actor_rollout_ref.rollout.name"} <= set(ignored)


def test_later_layers_win_and_interpolation_resolves():
    assert load_config(["recipe=countdown", "profile=gpu"]).recipe["prompt_style"] == "reasoning"
    assert configure("recipe=countdown").data.max_response_length < 50
    assert configure("recipe=countdown", "recipe.prompt_style=reasoning").data.max_response_length > 50
    config = configure(
        "recipe=countdown", "rollout.n=3", "rollout.n=5", "trainer.seed=${trainer.test_freq}", "imports=json"
    )
    assert (config.actor_rollout_ref.rollout.n, config.trainer.seed) == (5, config.trainer.test_freq)
    assert config.imports == ["recipes.countdown.countdown_agent_flow", "recipes.countdown.solver_judge", "json"]


def test_what_people_type_means_what_they_meant():
    config = configure("recipe=countdown", "trainer.total_epochs=3", "data.train_files=[~/a.csv]", r"rollout.stop='\n'")
    assert (config.trainer.total_training_steps, config.data.train_files) == (None, [str(Path.home() / "a.csv")])
    assert config.actor_rollout_ref.rollout.stop == ["\n"]


def test_a_recipes_resources_do_not_change_the_folder():
    changes = ["trainer.seed=0", "recipe.workers=7", "recipe.prompt_style=reasoning"]
    usual, more_workers, other = (run_directory(configure("recipe=alfworld", change)) for change in changes)
    assert usual == more_workers != other


def test_another_recipe_mode_algorithm_model_data_or_seed_gets_another_folder():
    changes = ["recipe=gsm8k", "recipe.mode=stepwise", "algorithm=rloo", "model.path=other/SmolLM2-135M-Instruct"]
    changes += ["data.train_files=a.csv", "data.train_files=b/a.csv", "trainer.seed=1", "recipe.numbers=4"]
    changes += ["agent.flow_args.env_type=other", "custom_reward_function.name=other"]
    folders = [run_directory(configure("recipe=countdown", change)) for change in [*changes, "trainer.seed=0"]]
    assert len(set(folders)) == len(folders) and folders[0].parent.name == "runs"
    assert run_directory(configure("recipe=countdown", "trainer.total_training_steps=9")) == folders[-1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.total_trainig_steps=1", "Did you mean 'trainer.total_training_steps'"),
        ("+trainer.sed=1", "Did you mean 'trainer.seed'"),
        ("temperature=1", "Did you mean 'actor_rollout_ref.rollout.temperature'"),
        ("recipe.promt_style=short", "Did you mean 'recipe.prompt_style'"),
        ("recipe.prompt_style=long", "Choose from: compact, short, reasoning"),
        ("recipe.data_seed=x", "recipe.data_seed must be of type int"),
        ("recipe=countdwn", "Did you mean 'countdown'"),
        ("algorithm=grop", "Did you mean 'grpo'"),
        ("algorithm.adv_estimator=rlo", "Did you mean 'rloo'"),
        ("profile=laptop", "Choose from: cluster, cpu, gpu"),
        ("rollout.n=1", "rollout.n to 2 or more"),
        ("rollout.n=many", "rollout.n='many'"),
        ("rollout.temperature=0", "greater than 0"),
        ("actor.optim.lr=nan", "finite"),
        ("rollout.stop=''", "at least 1 character"),
        ("rollout.n=2,4", "several values"),
        ("trainer.seed", "Write key=value"),
        ("trainer.seed=${nothing}", "Cannot resolve trainer.seed"),
        ("trainer.n_gpus_per_node=2", "use profile=cluster"),
        ("algorithm=ppo critic.enable=false", "needs a critic"),
        ("algorithm=reinforce actor.ppo_epochs=2", "one update per batch"),
        ("algorithm=reinforce actor={ppo_mini_batch_size:3,ppo_mini_batch_unit:steps}", "one update per batch"),
        ("reward.custom_reward_function.name=other", "'reward.custom_reward_function.name' is another name for"),
        ("custom_reward_function.reward_kwargs.scale=2", "reward_kwargs (scale)"),
        ("reward.reward_model.enable=true", "reward_model.enable=True"),
        ("rollout.enforce_eager=true", "docs/migrating.md"),
        ("agent.agent_flow_config_path=recipes/webshop/base.yaml", "Set recipe=webshop"),
        ("agent.default_agent_flow=agent_env_loop", "env_type in each row's env_kwargs"),
        ("rollout.prompt_length=5 data.max_prompt_length=6", "another name for"),
        ("custom_reward_function.name=length_scor", "Did you mean 'length_score'"),
        ("custom_reward_function={path:json,name:loads}", "must take (data_source"),
        ("custom_reward_function.path=missing.py", "missing.py does not exist"),
        ("agent.default_agent_flow=single_step", "Did you mean 'single_step_agent'"),
        ("agent.flow_args.depth=2", "flow_args"),
        ("model.path=./no/such/model", "no config.json in './no/such/model'"),
        ("model.path=not/a/model/name", "cannot load 'not/a/model/name'"),
        ("data.train_files=missing.parquet", "missing.parquet does not exist"),
        ("data.max_prompt_length=20", "task train:1 has"),
        ("data.max_prompt_length=20 data.filter_overlong_prompts=true", "Raise data.max_prompt_length"),
    ],
)
def test_a_mistake_gets_a_message_before_any_weights_load(tiny_run, tmp_path, override, message, capsys, monkeypatch):
    monkeypatch.delattr(learners, "load_model")
    assert main(expand([*tiny_run, *override.split()])) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_dry_run_prints_a_config_that_needs_no_model(capsys):
    assert main(["--dry-run", *expand(["recipe=countdown", "model.path=nobody/absent", "trainer.seed=7"])]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert Config.model_validate(printed).trainer.seed == 7


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/*/run_*.sh")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_script_composes_from_any_folder(script, tmp_path, monkeypatch, capsys):
    command = ["bash", script, "profile=cpu", "trainer.experiment_name='two words'", "--dry-run"]
    monkeypatch.chdir(tmp_path)
    if in_this_process := script != ROOT / "examples/hotpotqa/run_steppo.sh":
        # A new Python takes seconds, so only one script gets one. The others' arguments are passed on.
        (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if in_this_process:
        assert main(printed.partition("agent_r1.trainer.main_agent_ppo\n")[2].splitlines()) == 0
        printed = capsys.readouterr().out
    config = yaml.safe_load(printed)
    algorithm, _, mode = script.stem.removeprefix("run_").partition("_")
    algorithm, mode = (f"{algorithm}_{mode}", "") if mode in ("plus_plus", "grpo") else (algorithm, mode)
    algorithm, mode = {"solver": ("grpo", "solver_judge"), "agentscope": ("grpo", "")}.get(algorithm, (algorithm, mode))
    assert (config["recipe"]["name"], config["algorithm"]["name"]) == (script.parent.name, algorithm)
    assert (config["recipe"].get("mode", "single"), config["trainer"]["experiment_name"]) == (
        mode or ("step" if script.parent.name == "maze" else "single"),
        "two words",
    )


def test_importing_and_help_do_not_load_torch():
    program = (
        "import sys, agent_r1.cli\ntry: agent_r1.cli.main(['train', '--help'])\nfinally: print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "--dry-run" in output and output.endswith("False\n")


def test_without_a_recipe_the_error_says_what_is_missing():
    with pytest.raises(AgentR1Error, match="recipe=countdown"):
        train(configure())


def test_two_overrides_of_one_section_add_up_and_the_later_wins():
    overrides = [
        "data={max_prompt_length:7,train_batch_size:1}",
        "data.train_batch_size=2",
        "data={train_batch_size:3}",
    ]
    data = load_config(["profile=cpu", *overrides]).data
    assert (data.max_prompt_length, data.train_batch_size) == (7, 3)


def test_a_recipes_number_may_stand_in_quotes():
    assert load_config(["profile=cpu", "recipe=countdown", "recipe.numbers='4'"]).recipe["numbers"] == 4


def test_a_recipes_task_file_is_found_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock/base.yaml").write_text("data: {train_files: tasks.csv, val_files: [absent.csv]}")
    (tmp_path / "stock/tasks.csv").touch()
    monkeypatch.setenv("AGENT_R1_RECIPES", str(tmp_path))
    data = load_config(["profile=cpu", "recipe=stock"]).data
    assert (data.train_files, data.val_files) == ([str(tmp_path / "stock/tasks.csv")], ["absent.csv"])


@pytest.mark.parametrize(
    "url",
    [
        "http://<host>/v1",
        "http://a,b",
        "HTTP://host",
        "http://host:0",
        "http://host:99999",
        "http://host/v1?key=1",
        "http://me:key@host",
    ],
)
def test_a_url_to_which_no_route_can_be_appended_is_refused(url):
    with pytest.raises(AgentR1Error, match="URL like"):
        configure(f"rollout.server='{url}'")
    assert configure("rollout.server='http://[::1]:8000/v1'").actor_rollout_ref.rollout.server == "http://[::1]:8000"
