"""The compact style, recordings and the scripted policy."""

import json
import random
import re
from dataclasses import replace

import pytest

from agent_r1 import cli, train
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import DataError
from benchmarks.alfworld_expert import read_walkthroughs
from benchmarks.scripted import command_call
from recipes.alfworld import transcript
from recipes.alfworld.data_preprocess.demonstrations import import_demonstrations
from recipes.alfworld.data_preprocess.process_alfworld import build
from recipes.alfworld.demonstrations import searcher
from recipes.alfworld.demonstrations.demonstrator import demonstrate
from recipes.alfworld.demonstrations.goals import Goal
from recipes.alfworld.demonstrations.priors import Priors
from recipes.alfworld.demonstrations.recordings import FILE, find_recording
from recipes.alfworld.env.pool import GamePool
from tests.helpers.alfworld_games import needs_engine, play_game
from tests.helpers.support import configure, read_metrics, tool_call


class Sample:
    def __init__(self, source, folder):
        build(source, folder)
        self.source, self.folder, self.walkthroughs = source, folder, read_walkthroughs(source)
        self.overrides = ["recipe=alfworld", f"recipe.data_dir={folder}"]
        self.tasks = load_tasks(configure(*self.overrides), print)[0]

    def task(self, family):
        return next(task for task in self.tasks if task["extra_info"]["task_family"] == family)

    def starts_at_the_highest(self, task):
        known = self.walkthroughs[game_of(task)]
        kind, number = known["actions"][0].split()[-2:]
        return f"a {kind} {int(number) + 1}," not in known["observations"][0].replace(".", ",")

    def row(self, game):
        known = self.walkthroughs[game]
        texts = [known["observations"][0]]
        for command, answer in zip(known["actions"], known["observations"][1:], strict=True):
            texts += [command, answer]
        return {"game": known["game"], "conversations": turns(*texts)}

    def pull(self, *rows):
        (path := self.folder / "given.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        import_demonstrations(path, self.folder)


def turns(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


def game_of(task):
    return task["extra_info"]["game_relative_path"]


@pytest.fixture(scope="module")
def built(real_data, tmp_path_factory):
    return Sample(real_data / "alfworld", tmp_path_factory.mktemp("alfworld"))


@pytest.fixture
def sample(built):
    (built.folder / FILE).unlink(missing_ok=True)
    return built


@pytest.mark.parametrize(
    ("answer", "short"),
    [
        ("You arrive at loc 4. On the desk 1, you see a cd 2, a pen 1, and a pen 3.", "see cd 2 pen 1 pen 3"),
        ("You open the drawer 12. The drawer 12 is open. In it, you see nothing.", "empty"),
        ("You arrive at safe 1. The safe 1 is closed.", "closed"),
        ("You move the mug 1 to the desk 2.", "ok"),
        ("Nothing happens.", "no"),
        ("You are carrying: a mug 1.", "You are carrying: a mug 1."),
    ],
)
def test_answers_are_shortened(answer, short):
    assert transcript.shorten(answer) == short


def test_the_searcher_follows_its_priors_remembers_and_recovers(monkeypatch):
    priors = Priors()
    facts = ["objectType pen_a PenType", "receptacleType d_a DrawerType", "receptacleType s_a ShelfType"]
    priors.count("".join(f"({fact})" for fact in [*facts, "openable d_a", "inReceptacle pen_a d_a"]))
    assert (priors.finds_per_command("pen", "drawer"), priors.finds_per_command("pen", "shelf")) == (1 / 3, 0)
    monkeypatch.setattr(searcher, "SLIP_SHARE", 1)
    goal, room = Goal.read("put two pen in safe."), {"safe": 1, "shelf": 1, "drawer": 1}
    play = searcher.Searcher(goal, room, priors, "move {o} to {r}", random.Random(0)).play()
    script = """go to drawer 2: no; examine drawer 2: no; take pen 1 from drawer 2: no; go to drawer 1: closed;
        open drawer 1: see pen 2 pen 1; take pen 2 from drawer 1: ok; go to safe 1: closed; open safe 1: empty;
        move pen 2 to safe 1: ok; go to drawer 1: see pen 1; take pen 1 from drawer 1: ok; go to safe 1: see pen 2;
        move pen 1 to safe 1: ok"""
    steps = [tuple(step.strip().split(": ")) for step in script.split(";")]
    commands, answers = zip(*steps, strict=True)
    assert tuple(map(play.send, [None, *answers[:-1]])) == commands
    assert goal.is_reached_by(steps) and not goal.is_reached_by(steps[:-1])


def test_the_searcher_tries_the_lamp_at_once_and_then_searches_afresh(monkeypatch):
    monkeypatch.setattr(searcher, "SLIP_SHARE", 0)
    goal = Goal.read("look at pen under the desklamp.")
    play = searcher.Searcher(goal, {"desk": 3}, Priors(), "", random.Random(0)).play()
    script = """go to desk 3: empty; go to desk 2: see desklamp 2; go to desk 1: see pen 1; take pen 1 from desk 1: ok;
        use desklamp 1: no; go to desk 3: empty; go to desk 2: see desklamp 2; use desklamp 2: ok"""
    commands, answers = zip(*(step.strip().split(": ") for step in script.split(";")), strict=True)
    assert tuple(map(play.send, [None, *answers[:-1]])) == commands


def test_the_warm_start_takes_each_task_type_equally_often(sample, monkeypatch):
    monkeypatch.setattr("recipes.alfworld.data_preprocess.rows.GAMES_PER_TYPE", 1)
    tasks = load_tasks(configure(*sample.overrides, "algorithm=sft", "profile=cpu"), print)[0]
    kinds = [task["extra_info"]["task_family"] for task in tasks]
    assert sorted(kinds) == sorted({task["extra_info"]["task_family"] for task in sample.tasks}) and len(kinds) > 1


@needs_engine
@pytest.mark.parametrize(
    ("family", "style"),
    [("look_at_obj_in_light", "reasoning"), ("pick_two_obj_and_place", "compact"), ("pick_heat_then_place", "compact")],
)
def test_the_scripted_player_wins_on_the_engine(sample, family, style):
    task = sample.task(family)
    assert play_game(task, demonstrate(task, {"prompt_style": style}), style)[1] == 1


@needs_engine
def test_a_replay_needs_no_engine_and_has_the_engines_prompts(sample, monkeypatch):
    task = next(each for each in sample.tasks if sample.starts_at_the_highest(each) and "lamp" not in each.instruction)
    row, plan = sample.row(game_of(task)), sample.walkthroughs[game_of(task)]["actions"]
    # The benchmark's recordings leave out where the player arrives.
    for turn in row["conversations"]:
        turn["value"] = re.sub(r"You arrive at loc \d+\. ", "", turn["value"])
    row["conversations"][1:1] = turns("", "inventory", "You are not carrying anything.", "fly", "Nothing happens.")[1:]
    sample.pull(row)
    assert find_recording(sample.folder, game_of(task)).commands == plan
    shown = replace(task, metadata=task.metadata | {"is_demonstration": True})
    detour = [plan[0], "inventory", *plan[1:]]
    on_engine = play_game(task, plan)
    assert on_engine[1] == 1 and play_game(shown, detour) == play_game(task, detour)
    monkeypatch.delattr(GamePool, "open")
    assert play_game(shown, demonstrate(task, {"prompt_style": "compact"})) == on_engine


@needs_engine
def test_compact_prompts_only_grow_and_a_call_counts_too(sample):
    task = sample.task("pick_and_place")
    plan = sample.walkthroughs[game_of(task)]["actions"]
    replies = ["", tool_call("jump"), command_call(plan[0]), f" {plan[1]}\nand so on", *plan[2:]]
    prompts, reward = play_game(task, replies)
    assert reward == 1 and all(later[:-2] == earlier for earlier, later in zip(prompts, prompts[1:], strict=False))
    texts = [message["content"] for message in prompts[-1]]
    assert re.fullmatch(rf"Room:( [a-z]+ \d+)+\nTask: {task.instruction}", texts[0])
    assert texts[1::2] == replies[:-1] and texts[2] == "no" and "no tool 'jump'" in texts[4]


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ('"game"', '"trial"', "'game' is missing"),
        ('"conversations"', '"talk"', "'conversations' is missing"),
        ('"from": "gpt"', '"from": "human"', "each command and the game's answer"),
        ('"from": "gpt"', '"from": "robot"', "role 'robot'"),
        ('"go to', '"Thought: hm.\\nAction: go to', "one bare command"),
        ("Your task is to:", "Task:", "does not open with"),
        ("Your task is to: put", "Your task is to: eat", "but the game's is"),
        (" in/on ", " to ", "this game wants 'put .* in/on "),
    ],
)
def test_a_bad_row_is_named(sample, before, after, complaint):
    row = sample.row(game_of(sample.task("pick_and_place")))
    with pytest.raises(DataError, match=f"given.jsonl, line 2: .*{complaint}"):
        sample.pull(row, json.loads(json.dumps(row).replace(before, after)))
    assert not (sample.folder / FILE).exists()


def test_only_finished_episodes_of_training_games_are_taken(sample):
    unseen = next(game for game in sample.walkthroughs if game.startswith("valid_unseen"))
    with pytest.raises(DataError, match="line 1: .* is not a training game"):
        sample.pull(sample.row(unseen))
    rows = [sample.row(game_of(task)) for task in sample.tasks]
    sample.pull(*rows)
    for task in sample.tasks:
        is_usable = sample.starts_at_the_highest(task) and "lamp" not in task.instruction
        assert bool(find_recording(sample.folder, game_of(task))) == is_usable
    with pytest.raises(DataError, match="12 do not carry out their whole task"):
        sample.pull(*(row | {"conversations": row["conversations"][:-2]} for row in rows))


@needs_engine
def test_a_tiny_model_imitates_what_was_pulled(sample, tiny_model, tmp_path):
    given, data = tmp_path / "given.json", tmp_path / "data"
    given.write_text(json.dumps([sample.row(game_of(task)) for task in sample.tasks]))
    source = ["--source", str(sample.source), "--demonstrations", str(given), "--local_save_dir", str(data)]
    assert cli.main(["dataset", "pull", "alfworld", *source]) == 0
    where = [f"recipe.data_dir={data}", f"model.path={tiny_model}", f"trainer.default_local_dir={tmp_path / 'run'}"]
    small = ["data={train_batch_size:2,shuffle:false,max_response_length:64}", "trainer.total_training_steps=1"]
    train(configure("recipe=alfworld", "algorithm=sft", "trainer.test_freq=-1", *where, *small))
    assert read_metrics(tmp_path / "run")[-1]["demonstrations/kept"] == 1
