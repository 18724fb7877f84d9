"""The WebShop recipe, from a policy's replies through a real server to an update."""

import os
import signal
import sys

import pytest

from agent_r1 import train
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import AgentR1Error, ConfigError, DataError
from agent_r1.services.managed import Service, running_services, stop_services
from agent_r1.trainer.metrics import validation_metrics
from agent_r1.trainer.preflight import check_config
from agent_r1.trainer.update import Updater
from benchmarks.scripted import command_call
from benchmarks.webshop_expert import careless, oracle
from recipes.webshop.data_preprocess.process_webshop import build
from recipes.webshop.env.goals import load_goals
from recipes.webshop.reward_fn import compute_score
from tests.helpers.support import ALGORITHMS, ROOT, configure, make_row, play, read_metrics, tool_call
from tests.helpers.updates import Harness, train_on
from tests.helpers.webshop import SHIRT, needs_shop, write_raw

pytestmark = needs_shop
BUY_SHIRT = [command_call(command) for command in ("search[shirt]", f"click[{SHIRT}]", "click[Buy Now]")]


class Shop:
    def __init__(self, source, folder, kind=None):
        build(source, folder, kind)
        self.folder, self.oracle = folder, oracle(load_goals(folder / "goals.json"))
        self.overrides = ["recipe=webshop", f"recipe.data_dir={folder}", "agent.max_steps=15"]
        self.overrides.append("recipe.prompt_style=short")
        self.overrides.append("data={max_prompt_length:4000,max_response_length:400,val_max_samples:-1}")

    def tasks(self, *overrides):
        train, test = load_tasks(configure(*self.overrides, *overrides), print)
        return test, train

    def play(self, chat, policy, tasks, *overrides):
        return play(chat, policy, tasks, *self.overrides, *overrides)


@pytest.fixture(scope="module", autouse=True)
def services():
    yield
    stop_services()


@pytest.fixture(scope="module")
def sample(real_data, tmp_path_factory):
    return Shop(real_data / "webshop", tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop(write_raw(tmp_path_factory.mktemp("raw")), tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def shirt(shop):
    return next(task for split in shop.tasks() for task in split if task.ground_truth["asin"] == SHIRT)


def test_twenty_fixed_goals_twice_give_the_same_goals_and_an_oracle_scores_1_in_both_metrics(sample, chat, tmp_path):
    (tmp_path / "ids.csv").write_text("goal_index\n" + "\n".join(map(str, range(100, 120))))
    instructions = [goal.instruction_text for goal in load_goals(sample.folder / "goals.json")[100:120]]
    assert len(set(instructions)) == 20
    for seed in (0, 1):
        stop_services()
        tasks, _ = sample.tasks(f"data.val_files={tmp_path / 'ids.csv'}", f"trainer.seed={seed}")
        episodes, _ = sample.play(chat, sample.oracle, tasks)
        for episode, instruction in zip(episodes, instructions, strict=True):
            assert f"Instruction: {instruction}\n" in chat.decode(episode.steps[0].prompt_ids)
            assert [step.reward for step in episode.steps] == [0] * (len(episode.steps) - 1) + [10]
        metrics = validation_metrics(episodes, 1)
        assert metrics["val-core/webshop/acc/mean@1"] == metrics["val-aux/webshop/task_score/mean@1"] == 1
    metrics = validation_metrics(sample.play(chat, careless, tasks)[0], 1)
    assert metrics["val-core/webshop/acc/mean@1"] == 0 < metrics["val-aux/webshop/task_score/mean@1"] < 0.5


def test_the_oracle_meets_every_instruction_that_people_wrote(real_data, chat, tmp_path):
    human = Shop(real_data / "webshop", tmp_path, "human")
    episodes, _ = human.play(chat, human.oracle, sum(human.tasks(), []))
    assert [(episode.is_correct, episode.termination) for episode in episodes] == [(True, "env_done")] * 13


@pytest.mark.parametrize(
    ("settings", "reward"),
    [([], 0), (["recipe.reward=task_score"], 5), (["recipe.reward=task_score", "recipe.success_reward=1"], 0.5)],
)
def test_the_training_reward_is_a_setting_and_the_metrics_are_not(shop, shirt, chat, settings, reward):
    (episode,), _ = shop.play(chat, BUY_SHIRT, [shirt], *settings)
    assert (episode.reward, episode.metrics["task_score"], episode.is_correct) == (reward, 0.5, False)


def test_bad_replies_use_up_a_step_and_leave_the_shop_alone(shop, shirt, chat):
    replies = [
        "I bought it.",
        '<tool_call>{"name": </tool_call>',
        tool_call("env_step", command=7),
        "thinking " * 100,
        command_call("buy\n\ud800"),
        command_call(f"click[{SHIRT}]"),
        BUY_SHIRT[0] + BUY_SHIRT[1],
        *BUY_SHIRT[1:2],
        command_call("click[Features]"),
    ]
    (episode,), prompts = shop.play(chat, replies, [shirt], "agent.max_steps=9", "recipe.prompt_style=history")
    notices = ["no call of env_step", "not valid JSON", "wrong arguments", "cut off", "a command is", "no such label"]
    assert all(notice in prompt for notice, prompt in zip(notices, prompts[1:7], strict=True))
    assert [step.reward for step in episode.steps] == [-0.1] * 4 + [0] * 5
    assert [step.anchor == episode.steps[0].anchor for step in episode.steps] == [True] * 7 + [False] * 2
    assert prompts[-1].count("Earlier page:") == 2 and "Your command: buy ?" in prompts[6]
    counts = [episode.metrics[key] for key in ("malformed_tool_calls", "refused_commands", "purchases", "task_score")]
    assert counts == [3, 2, 0, 0] and episode.metrics["truncated_replies"] == 1 and episode.termination == "max_steps"


def test_a_given_url_is_used_and_must_hold_the_tasks_goals(shop, shirt, chat, tmp_path):
    url = Service("WebShop", "recipes.webshop.env.server:create_app", {"data_dir": str(shop.folder)}).connect().url
    elsewhere = [f"recipe.env_url={url}", f"recipe.data_dir={tmp_path}"]
    (episode,), _ = shop.play(chat, shop.oracle, [shirt], *elsewhere)
    assert episode.is_correct
    for change, complaint in (({"asin": "B1"}, "is for B1 in the task file"), ({"goal_index": 2}, "goals are 0 to 1")):
        extra_info = shirt.metadata["extra_info"] | change
        other = type(shirt)(shirt.id, shirt.messages, metadata=shirt.metadata | {"extra_info": extra_info})
        (episode,), _ = shop.play(chat, shop.oracle, [other], *elsewhere)
        assert complaint in episode.error


@pytest.mark.parametrize("algorithm", ["grpo", "gigpo"])
def test_an_update_favours_the_expert(shop, shirt, chat, tiny_model, algorithm):
    (expert,), _ = shop.play(chat, shop.oracle, [shirt])
    lamp = [command_call(command) for command in ("search[lamp]", "click[B000LAMP03]", "click[Buy Now]")]
    (wrong,), _ = shop.play(chat, lamp, [shirt])
    wrong.id += "-wrong"
    assert (expert.reward, wrong.reward) == (10, 0)
    harness = Harness(tiny_model, chat, f"algorithm={algorithm}", "actor.optim.lr=1e-3")

    def likelihood(episode):
        rows = [make_row(step.prompt_ids, step.response_ids) for step in episode.steps]
        return sum(logprobs.mean() for logprobs in harness.backend.policy.score(rows)) / len(rows)

    before = likelihood(expert), likelihood(wrong)
    train_on(harness.updater, [expert, wrong], 1)
    assert likelihood(expert) - before[0] > max(0, likelihood(wrong) - before[1])


def test_a_killed_server_stops_the_run_with_the_cause_and_the_run_resumes(shop, tiny_model, tmp_path, monkeypatch):
    small = ["data={max_response_length:4,train_batch_size:1}", "agent.max_steps=2", "rollout.n=2"]
    where = [f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path}"]
    config = configure(*shop.overrides, *small, *where, "trainer.total_training_steps=3")
    update = Updater.update

    def update_and_kill(updater, batch):
        os.kill(running_services()["WebShop"], signal.SIGKILL)
        return update(updater, batch)

    stop_services()
    with monkeypatch.context() as patch, pytest.raises(AgentR1Error, match="WebShop service was killed by signal 9"):
        patch.setattr(Updater, "update", update_and_kill)
        train(config)
    before = read_metrics(tmp_path)
    assert [line["step"] for line in before] == [0, 1]
    train(config)
    after = read_metrics(tmp_path)
    assert after[:2] == before and [line["rollout/errors"] for line in after[1:]] == [0, 0, 0]
    assert after[-1]["val-aux/webshop_full_test/task_score/mean@1"] == 0 and not running_services()


def test_a_missing_spacy_model_stops_the_run_before_the_policy_loads(tiny_model, tmp_path, monkeypatch):
    shop = Shop(write_raw(tmp_path / "raw"), tmp_path / "shop")
    monkeypatch.setitem(sys.modules, "en_core_web_sm", None)
    with pytest.raises(ConfigError, match="-m spacy download en_core_web_sm"):
        train(configure(*shop.overrides, f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path / 'run'}"))


@pytest.mark.parametrize("setting", ["invalid_tool_call_penalty=-0.1", "success_reward=0", "env_timeout=0"])
def test_a_setting_out_of_range_is_refused(shop, shirt, chat, setting):
    (episode,), _ = shop.play(chat, BUY_SHIRT, [shirt], f"recipe.{setting}")
    assert episode.error.startswith("ConfigError") and setting.partition("=")[0] in episode.error


def test_a_row_that_names_no_goal_is_refused(shop, tmp_path):
    (tmp_path / "ids.csv").write_text("goal_index\n0\n-1\n")
    with pytest.raises(DataError, match="ids.csv, line 3: goal_index"):
        shop.tasks(f"data.val_files={tmp_path / 'ids.csv'}")


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_script_composes_on_every_profile(algorithm, profile):
    assert f'launch.sh" webshop {algorithm} "$@"' in (ROOT / f"examples/webshop/run_{algorithm}.sh").read_text()
    config, warnings = configure("recipe=webshop", f"algorithm={algorithm}", f"profile={profile}"), []
    check_config(config, warnings.append)
    assert not warnings and (config.actor_rollout_ref.rollout.n == 1) == (algorithm in ("ppo", "steppo"))


def test_only_the_shop_can_score():
    with pytest.raises(ValueError, match="webshop_agent"):
        compute_score("webshop_full_test", "I bought it", {"asin": SHIRT}, {"index": 0})
