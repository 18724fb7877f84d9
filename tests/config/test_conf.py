import pytest
import yaml

from agent_r1 import AgentR1Error, cli, load_config
from agent_r1.config.load import to_yaml
from tests.helpers.support import configure, expand

AJET = """
ajet:
  project_name: sums
  backbone: verl
  model: {path: some/model}
  data: {train_batch_size: 32, max_response_length: 9000}
  task_reader:
    type: jsonl_dataset_file
    jsonl_dataset_file: {training: {file_path: a.jsonl}}
  task_judge: {judge_protocol: my.module->Judge}
  rollout:
    user_workflow: my.module->Workflow
    num_repeat: 4
    max_response_length_in_one_turn: 256
  trainer_common: {optim: {lr: 1e-5}, n_gpus_per_node: 8}
trainer: {seed: 3}
defaults: [ajet_default, _self_]
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(expand(overrides), conf=tmp_path / "my.yaml")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "recipe: countdown\nrecipe.mode: stepwise\nalgorithm: rloo\nalgorithm.gamma: 0.5\ntrainer.seed: 2",
        "recipe: {name: countdown, mode: stepwise}\nalgorithm:\n  name: rloo\n  gamma: 5e-1\ntrainer:\n  seed: 2",
        "\ufeff---\r\nrecipe: countdown # ü\r\nrecipe.mode: stepwise\r\nalgorithm: {name: rloo, gamma: .5}\r\n"
        "data:\r\ntrainer: {seed: '2'}\r\n",
    ],
)
def test_a_file_means_what_the_same_overrides_mean(load, text):
    same = ["recipe=countdown", "recipe.mode=stepwise", "algorithm=rloo", "algorithm.gamma=.5", "trainer.seed=2"]
    assert load(text) == load_config(expand(same))


def test_overrides_win_over_the_file(load):
    text = "profile: gpu\nalgorithm: {name: grpo, adv_estimator: grpo, gamma: 0.5}\nimports: json\n"
    text += "rollout.user_workflow: a->B\ntrainer: {seed: 1, total_training_steps: 5}"
    overrides = ["algorithm=rloo", "trainer.seed=2", "agent.default_agent_flow=c", "trainer.total_epochs=3"]
    config = load(text, *overrides, "imports=re")
    assert (config.profile, config.algorithm.adv_estimator, config.algorithm.gamma) == ("cpu", "rloo", 0.5)
    assert (config.trainer.seed, config.trainer.total_training_steps, config.imports) == (2, None, ["json", "re"])
    assert config.actor_rollout_ref.rollout.agent.default_agent_flow == "c"


def test_variants_apply_by_the_final_settings_and_steer_the_recipes(load):
    text = "recipe: countdown\nvariants:\n- when: {profile: cpu, algorithm: grpo}\n  recipe.prompt_style: reasoning"
    assert load(text).data.max_response_length == 512 and load(text, "algorithm=rloo").data.max_response_length == 16


def test_a_runs_own_config_loads_again(load):
    config = configure("recipe=countdown", "recipe.mode=stepwise", "algorithm=gigpo")
    assert to_yaml(load(to_yaml(config))) == to_yaml(config)


def test_an_agentjet_file_loads_and_names_what_it_ignores_once(load, caplog):
    config = load(AJET, "data.train_batch_size=2")
    model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    assert (model.path, rollout.n, config.actor_rollout_ref.actor.optim.lr) == ("some/model", 4, 1e-5)
    assert (rollout.agent.default_agent_flow, rollout.agent.evaluator) == ("my.module->Workflow", "my.module->Judge")
    assert (config.data.max_response_length, config.data.train_batch_size, config.trainer.seed) == (256, 2, 3)
    assert config.task_reader.dataset_file.training.file_path == ["a.jsonl"]
    (message,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert message.endswith("backbone, ajet.data.max_response_length, ajet.trainer_common.n_gpus_per_node, defaults.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {sed: 1}", r"'trainer.sed' in .*my.yaml. Did you mean 'trainer.seed'"),
        ("ajet: {backbone: verl}\ntrainer.sed: 1", "Did you mean 'trainer.seed'"),
        ("recipie: countdown", "my.yaml. Did you mean 'recipe'"),
        ("trainer.seed: many", r"trainer.seed='many' \(in .*my.yaml\)"),
        ("trainer: {seed: 1}\ntrainer.seed: 2", "my.yaml sets 'trainer.seed' twice"),
        ("trainer.seed: 1\ntrainer.seed: 2", "(?s)my.yaml.*duplicate key"),
        ("trainer:\n\tseed: 1", "(?s)my.yaml.*line 2"),
        ("trainer.seed: ${", "my.yaml"),
        ("a: !!python/object/apply:os.getcwd []", "my.yaml as YAML"),
        ("", "my.yaml holds no settings"),
        ("- a", "my.yaml holds no settings"),
        pytest.param("#" * 2**21, "my.yaml is over 1 MiB", id="large"),
        (b"# \xfc", "my.yaml"),
        ("variants: [{trainer.seed: 1}]", "my.yaml: `variants` must be"),
        ("variants: [{when: {profil: cpu}}]", "Did you mean 'profile'"),
        ("variants: [{when: {profile: cpu}, algorithm: ppo}]", "cannot choose 'algorithm'"),
    ],
)
def test_a_mistake_names_the_file(load, text, message):
    with pytest.raises(AgentR1Error, match=message):
        load(text)


def test_a_dry_run_takes_a_file(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("recipe: countdown\nprofile: gpu\ntrainer.seed: 1")
    assert cli.main(["train", "trainer.seed=4", "--conf", str(tmp_path / "a.yaml"), "--dry-run"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["recipe"]["name"], printed["profile"], printed["trainer"]["seed"]) == ("countdown", "gpu", 4)
    assert cli.main(["train", "--conf", str(tmp_path / "b.yaml")]) == 1
    assert "b.yaml does not exist" in capsys.readouterr().err


def test_an_override_of_a_recipes_setting_reaches_the_flow_past_a_runs_own_file(tmp_path):
    (tmp_path / "config.yaml").write_text(
        to_yaml(load_config(["profile=cpu", "recipe=webshop", "recipe.reward=task_score"]))
    )
    config = load_config(["recipe.data_dir=elsewhere"], conf=tmp_path / "config.yaml")
    arguments = config.actor_rollout_ref.rollout.agent.flow_args
    assert (arguments["data_dir"], arguments["reward"]) == ("elsewhere", "task_score")
