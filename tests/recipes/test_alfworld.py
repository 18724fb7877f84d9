"""The ALFWorld recipe, from a policy's replies to an update."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from agent_r1 import train
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import ConfigError
from agent_r1.trainer.metrics import validation_metrics
from agent_r1.trainer.preflight import check_config
from benchmarks.alfworld_expert import follow, read_walkthroughs
from benchmarks.scripted import command_call
from recipes.alfworld.data_preprocess.process_alfworld import build
from recipes.alfworld.env.alfworld_wrapper import AlfworldEnv
from recipes.alfworld.env.processes import Worker
from recipes.alfworld.reward_fn import compute_score
from tests.helpers.alfworld_games import LAMP, MUG, SEEN, needs_engine
from tests.helpers.support import ALGORITHMS, configure, make_row, play, read_metrics, tool_call
from tests.helpers.updates import Harness, train_on

pytestmark = needs_engine


class Sample:
    def __init__(self, source, folder):
        build(source, folder)
        self.folder, self.walkthroughs = folder, read_walkthroughs(source)
        self.overrides = ["recipe=alfworld", f"recipe.data_dir={folder}", "data.max_response_length=128"]
        self.overrides.append("recipe.prompt_style=short")
        self.tasks = load_tasks(configure(*self.overrides, "data.val_max_samples=-1"), print)[1]

    def game(self, name):
        (path,) = (path for path in self.walkthroughs if path.startswith(name))
        (task,) = (task for task in self.tasks if task.metadata["extra_info"]["game_relative_path"] == path)
        return task, self.walkthroughs[path]["actions"]

    def play(self, chat, policy, tasks, *overrides):
        return play(chat, policy, tasks, *self.overrides, "agent.max_steps=6", *overrides)


@pytest.fixture(scope="module")
def sample(real_data, tmp_path_factory):
    return Sample(real_data / "alfworld", tmp_path_factory.mktemp("alfworld"))


def test_the_expert_wins_and_success_is_reported_by_split_and_task_type(sample, chat):
    (seen, seen_plan), (lamp, lamp_plan), (mug, mug_plan) = map(sample.game, (SEEN, LAMP, MUG))
    plans = {seen.instruction: seen_plan, lamp.instruction: lamp_plan, mug.instruction: mug_plan[:-1]}

    def policy(prompt):
        return follow(plans[re.search("Your task is to: (.*)", prompt)[1]])(prompt)

    episodes, _ = sample.play(chat, policy, [seen, lamp, mug])
    assert [[step.reward for step in episode.steps] for episode in episodes] == [
        [0] * (len(seen_plan) - 1) + [1],
        [0] * (len(lamp_plan) - 1) + [1],
        [0] * 6,
    ]
    assert [episode.termination for episode in episodes] == ["env_done", "env_done", "max_steps"]
    metrics = validation_metrics(episodes, 1)
    assert {key: value for key, value in metrics.items() if "/acc/" in key or "/success/" in key} == {
        "val-core/alfworld_valid_seen/acc/mean@1": 1,
        "val-aux/alfworld_valid_seen/success/pick_and_place/mean@1": 1,
        "val-core/alfworld_valid_unseen/acc/mean@1": 0.5,
        "val-aux/alfworld_valid_unseen/success/look_at_obj_in_light/mean@1": 1,
        "val-aux/alfworld_valid_unseen/success/pick_and_place/mean@1": 0,
    }


def test_the_newer_grammar_is_won_with_the_verbs_of_its_prompt(sample, chat, tmp_path):
    task, plan = sample.game(MUG)
    files = Path(find_spec("alfworld").origin).parent / "data"
    relative = Path("games", task.metadata["extra_info"]["game_relative_path"])
    game = json.loads((sample.folder / relative).read_text())
    game["pddl_domain"] = (files / "alfred.pddl").read_text()
    game["grammar"] = (files / "alfred.twl2").read_text().replace("UNKNOWN GOAL", task.instruction.rstrip("."))
    (tmp_path / relative).parent.mkdir(parents=True)
    (tmp_path / relative).write_text(json.dumps(game))
    moved = type(task)(task.id, task.messages, metadata=task.metadata | {"data_dir": str(tmp_path)})
    (episode,), prompts = sample.play(chat, follow(plan), [moved])
    assert episode.reward == 1 and episode.metrics["inadmissible_commands"] == 0
    assert "in/on" in plan[-1] and '"move mug' in episode.steps[-1].model_response
    assert not any("in/on" in prompt or "help" in prompt.partition("Admissible")[2] for prompt in prompts)


def test_bad_replies_use_up_a_step_and_leave_the_game_alone(sample, chat):
    replies = [
        "I have won.",
        '<tool_call>{"name": </tool_call>',
        tool_call("env_step", command=7),
        "thinking " * 100,
        command_call("fly\n\ud800" + "y" * 5),
        command_call("go to desk 1") + command_call("go to bed 1"),
        command_call("look"),
    ]
    overrides = ["agent.max_steps=7", "data.max_response_length=200"]
    (episode,), prompts = sample.play(chat, replies, [sample.game(LAMP)[0]], *overrides)
    notices = ["no call of env_step", "not valid JSON", "wrong arguments", "cut off", "Nothing happens."]
    assert all(notice in prompt for notice, prompt in zip(notices, prompts[1:6], strict=True))
    assert "middle of a room" in prompts[4] and "1. fly ?yyyyy\n2. go to desk 1\n\n" in prompts[6]
    assert [step.anchor == "start" for step in episode.steps] == [True] * 6 + [False]
    counts = [episode.metrics[key] for key in ("malformed_tool_calls", "truncated_replies", "inadmissible_commands")]
    assert counts == [3, 1, 1] and episode.reward == 0


def test_a_dead_worker_is_an_error_and_not_a_reward_of_zero(sample, chat, monkeypatch):
    task, plan = sample.game(LAMP)
    ask, victims = Worker.ask, []

    async def ask_after_one_crash(worker, request, seconds):
        if request == plan[1] and not victims:
            victims.append(psutil.Process(worker.pid))
            victims[0].kill()
        return await ask(worker, request, seconds)

    monkeypatch.setattr(Worker, "ask", ask_after_one_crash)
    episodes, _ = sample.play(chat, follow(plan), [task], "rollout.n=3")
    (failed,) = (episode for episode in episodes if episode.error)
    assert "died" in failed.error and failed.termination == "error" and not failed.steps
    assert [episode.reward for episode in episodes if not episode.error] == [1, 1]


def test_gigpo_groups_later_steps_by_state_and_an_update_favours_the_expert(sample, chat, tiny_model):
    task, plan = sample.game(LAMP)
    (expert,), _ = sample.play(chat, follow(plan), [task])
    (wrong,), _ = sample.play(chat, follow(["go to bed 1", plan[0]]), [task], "agent.max_steps=3")
    wrong.id += "-wrong"
    assert (expert.reward, wrong.reward) == (1, 0)
    assert wrong.steps[2].anchor == expert.steps[1].anchor != wrong.steps[1].anchor
    harness = Harness(tiny_model, chat, "algorithm=gigpo", "actor.optim.lr=1e-3")

    def likelihood(episode):
        rows = [make_row(step.prompt_ids, step.response_ids) for step in episode.steps]
        return sum(logprobs.mean() for logprobs in harness.backend.policy.score(rows))

    before = likelihood(expert)
    assert train_on(harness.updater, [expert, wrong], 1)["gigpo/step_group_size"] > 1
    assert likelihood(expert) > before
    # Only a step that shares its state with another gets a term beyond its episode's.
    assert expert.steps[1].advantage > expert.steps[-1].advantage + 0.5
    assert wrong.steps[2].advantage < wrong.steps[1].advantage - 0.5


def test_a_tiny_model_trains(sample, tiny_model, tmp_path):
    small = ["data={max_response_length:4,val_max_samples:1,train_batch_size:1,shuffle:false}", "agent.max_steps=2"]
    where = [f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path}"]
    train(configure(*sample.overrides, *small, *where, "rollout.n=2", "trainer.total_training_steps=1"))
    last = read_metrics(tmp_path)[-1]
    assert (last["rollout/errors"], last["rollout/steps_per_episode"]) == (0, 2)
    assert [value for key, value in last.items() if key.startswith("val-core/alfworld_valid_")] == [0]


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_composes_on_every_profile(algorithm, profile):
    config, warnings = configure("recipe=alfworld", f"algorithm={algorithm}", f"profile={profile}"), []
    check_config(config, warnings.append)
    assert not warnings and (config.actor_rollout_ref.rollout.n == 1) == (algorithm in ("ppo", "steppo"))


def test_a_limit_that_would_block_forever_is_refused():
    with pytest.raises(ConfigError, match="recipe.max_open_games"):
        AlfworldEnv("short", workers=1, max_open_games=0, engine_timeout=1)


def test_only_the_game_can_score():
    with pytest.raises(ValueError, match="alfworld_agent"):
        compute_score("alfworld_train", "I won", {"success": None}, {"index": 0})
