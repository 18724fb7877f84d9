from collections import Counter

import pytest

from agent_r1 import AgentR1Error, Task, load_config, train
from agent_r1.cli import main
from agent_r1.config.load import to_yaml
from agent_r1.config.task_sources import by_source
from agent_r1.data.order import WeightedOrder
from agent_r1.runs.naming import run_directory
from tests.helpers.support import configure, make_task, play, read_metrics, read_rollouts, write_jsonl


def three(data_source, solution_str, ground_truth, extra_info):
    return {"score": 3.0, "is_correct": True}


def by_length(task, episodes):
    return [len(episode.steps[-1].model_response) for episode in episodes]


def too_few(task, episodes):
    return [1.0]


def not_a_number(task, episodes):
    return [float("nan")] * len(episodes)


def judge_is_down(task, episodes):
    if task.id == "bad":
        raise ConnectionError("no judge")
    return [1] * len(episodes)


def sorts_in_place(task, episodes):
    episodes.sort(key=lambda episode: episode.id)


@pytest.fixture
def two_sources(tiny_model, tmp_path):
    sums = write_jsonl(tmp_path / "sums.jsonl", [{"question": f"{n}+1", "answer": n + 1} for n in range(20)])
    (tmp_path / "mix.yaml").write_text(f"""
profile: cpu
model.path: {tiny_model}
rollout.n: 2
data: {{train_batch_size: 4, val_max_samples: 2}}
trainer: {{total_training_steps: 2, default_local_dir: {tmp_path / "run"}}}
task_sources:
  sums:
    weight: 3
    data: {{train_files: {sums}, max_response_length: 2}}
    custom_reward_function: {{path: {__name__}, name: three}}
  puzzles:
    recipe: countdown
    recipe.mode: stepwise
    data: {{default_rows: tests.helpers.agents:few_puzzles, max_response_length: 6}}
""")
    return tmp_path / "mix.yaml"


def test_each_source_has_its_own_flow_reward_length_and_share(two_sources, tmp_path, capsys):
    run = train(load_config([], two_sources))
    for step in (1, 2):
        rows = read_rollouts(run, f"train_{step:06d}")
        sums, puzzles = ([row for row in rows if row["task_id"].startswith(name)] for name in ("sums/", "puzzles/"))
        assert [len({row["task_id"] for row in own}) for own in (sums, puzzles)] == [3, 1]
        assert {row["reward"] for row in sums} == {3} and max(row["reward"] for row in puzzles) < 1
        assert [max(len(row["response_ids"]) for row in own) for own in (sums, puzzles)] == [2, 6]
    last = read_metrics(run)[-1]
    assert (last["source/sums/share"], last["source/sums/reward"], last["source/puzzles/acc"]) == (0.75, 3, 0)
    assert (last["val-core/sums/acc/mean@1"], last["val-core/puzzles/acc/mean@1"]) == (1, 0)
    assert main(["eval", str(run), "--output", str(tmp_path / "eval")]) == 0
    assert "Accuracy 50.0% on 4 tasks" in capsys.readouterr().out


def test_a_source_inherits_the_runs_recipe_and_the_stored_settings_give_the_same_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-0123456789abcdef")
    typed = ["recipe=countdown", "recipe.numbers=4", "task_sources.a.recipe.mode=stepwise", "task_sources.b.weight=2"]
    typed += ["task_sources.b.custom_reward_function.reward_kwargs.api_key=${oc.env:JUDGE_KEY}"]
    config = configure(*typed, "task_sources.c.recipe=gsm8k")
    a, b, c = by_source(config).values()
    flows = [each.actor_rollout_ref.rollout.agent.default_agent_flow for each in (a, b, c)]
    assert flows == ["countdown_stepwise", "countdown", "single_step_agent"]
    assert [each.recipe.get("numbers") for each in (a, b, c)] == [4, 4, None]
    assert config.data.max_response_length == c.data.max_response_length > a.data.max_response_length
    (tmp_path / "config.yaml").write_text(stored := to_yaml(config))
    again = load_config([], tmp_path / "config.yaml")
    assert "sk-0123" not in stored and again.task_sources == config.task_sources
    assert run_directory(again) == run_directory(config) != run_directory(configure(*typed))
    assert run_directory(configure(*typed)) != run_directory(configure(*typed, "task_sources.b.weight=3"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task_sources.sums.rollout.n=3", "a source cannot set 'rollout.n'"),
        ("task_sources.sums.weight=0", "task_sources.sums.weight=0"),
        ("task_sources.sums=3", "Write task_sources.<name>.<key>"),
        ("task_sources.puzzles.recipe.mod=x", "In the task source 'puzzles'.*Did you mean 'recipe.mode'"),
        ("task_sources.sums.data.train_files=absent.csv", "In the task source 'sums'.*absent.csv does not exist"),
        ("task_sources.sums.custom_reward_function.path=null", "no reward for the task source 'sums'"),
        ("data.train_files=left_out.csv", "data.train_files would not be read"),
    ],
)
def test_a_mistake_names_its_source(two_sources, override, message):
    with pytest.raises(AgentR1Error, match=message):
        train(load_config([override], two_sources))


def test_weights_hold_across_epochs_and_a_source_repeats_only_when_it_has_run_out():
    sizes, weights = {"small": 7, "large": 50, "rare": 5}, {"small": 10, "large": 9.5, "rare": 0.5}
    tasks = [Task(f"{name}{n}", [], source=name) for name, size in sizes.items() for n in range(size)]
    order = WeightedOrder(tasks, 1, 0, True, weights)
    taken = [task for _ in range(400) for task in order.take()]
    assert Counter(task.source for task in taken) == {"small": 200, "large": 190, "rare": 10}
    for name, size in sizes.items():
        own = [task.id for task in taken if task.source == name]
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))
    resumed = WeightedOrder(tasks, 1, 0, True, weights)
    resumed.go_to(order.epoch, order.taken, [])
    assert [resumed.take() for _ in range(70)] == [order.take() for _ in range(70)]
    batch = WeightedOrder(tasks, 40, 0, True, weights).take()
    assert len({task.id for task in batch}) == len(batch) < 40


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_group_reward_adds_to_each_episodes_own_and_leaves_validation_alone(chat, isolation):
    settings = "rollout.n=3", f"agent.group_reward={__name__}:by_length", f"agent.isolation={isolation}"
    settings += (f"custom_reward_function={{path:{__name__},name:three}}",)
    episodes, _ = play(chat, ["a", "bbb", "cc"], [make_task()], *settings)
    rewards = {each.steps[0].model_response: (each.reward, each.steps[0].reward) for each in episodes}
    assert rewards == {"a": (4, 4), "bbb": (6, 6), "cc": (5, 5)}
    assert play(chat, ["a"], [make_task()], *settings, is_validation=True)[0][0].reward == 3


@pytest.mark.parametrize(
    ("judge", "cause"), [(too_few, "a list of 2 numbers"), (not_a_number, "finite"), (sorts_in_place, "'sort'")]
)
def test_a_faulty_group_reward_fails_its_group(chat, judge, cause):
    episodes, _ = play(chat, "ab", [make_task()], "rollout.n=2", f"agent.group_reward={__name__}:{judge.__name__}")
    assert [cause in episode.error and not episode.steps for episode in episodes] == [True, True]


def test_a_judges_outage_fails_only_its_own_group(chat):
    tasks = [make_task(name="bad"), make_task(name="good")]
    episodes, _ = play(chat, "abcd", tasks, "rollout.n=2", f"agent.group_reward={__name__}:judge_is_down")
    assert [each.error or each.reward for each in episodes] == ["ConnectionError: no judge"] * 2 + [1, 1]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_group_reward_alone_gives_advantages(tiny_model, tmp_path, monkeypatch, staleness):
    monkeypatch.chdir(tmp_path)
    settings = {"profile": "cpu", "model.path": tiny_model, "rollout.n": 2, "algorithm": "rloo"}
    settings |= {"algorithm.use_kl_in_reward": False, "data": {"max_response_length": 3, "train_batch_size": 2}}
    settings |= {"trainer": {"total_training_steps": 1, "max_staleness": staleness}}
    run = train(settings, tasks=[{"question": f"q{n}"} for n in range(10)], group_reward=by_place)
    assert [row["advantage"] for row in read_rollouts(run, "train_000001")] == [-1, 1, -1, 1]
    assert not any(name.startswith("val-core") for line in read_metrics(run) for name in line)


def by_place(task, episodes):
    return range(len(episodes))
