import io
from collections import Counter

import pytest
from PIL import Image

from agent_r1.chat.loading import load_chat_format
from agent_r1.cli import main
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import ConfigError
from recipes.maze.env.game import Maze, draw, generate
from recipes.maze.reward_fn import read_move
from tests.data.test_images import Sampler
from tests.helpers import vision
from tests.helpers.support import configure, expand, play, read_metrics
from tests.recipes.test_players import assert_append_only, demonstrate, success

FEW = ["recipe=maze", "recipe={train_mazes:8,val_mazes:4}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("model"))


def test_a_worked_maze():
    maze = Maze(3, frozenset({(0, 1), (1, 1)}), (0, 0), (0, 2))
    assert (str(maze), maze.distance(), maze.best_moves()) == ("P#G/.#./...", 6, ["down"])
    assert maze.moved("right") == maze.moved("up") == maze
    picture = Image.open(io.BytesIO(draw(maze)))
    assert [picture.getpixel((x, 32)) for x in (32, 96, 160)] == [(255, 0, 0), (128, 128, 128), (50, 205, 50)]
    assert Image.open(io.BytesIO(draw(maze, True))).getcolors() == [(192 * 192, (255, 255, 255))]


def test_no_picture_is_in_both_splits_and_guessing_earns_a_quarter():
    train, val = load_tasks(configure("recipe=maze"), print)
    pictures = [draw(generate(task["seed"], task["size"], task["max_distance"])) for task in train + val]
    assert len(set(pictures)) == len(pictures) and len({task.instruction for task in train + val}) == 1
    assert set(Counter(task.ground_truth for task in val).values()) == {len(val) // 4}
    with pytest.raises(ConfigError, match="recipe.size"):
        load_tasks(configure("recipe=maze", "recipe.size=1"), print)


@pytest.mark.parametrize("given", [[], ["model.path=HuggingFaceTB/SmolVLM-256M-Instruct"], ["model.path=other"]])
def test_only_smolvlm_is_set_to_one_tile(given):
    model = configure("recipe=maze", *given).actor_rollout_ref.model
    assert model.image_processor == ({"size": {"longest_edge": 512}} if "SmolVLM" in model.path else {})


def test_only_one_named_move_counts():
    replies = {" Left.": "left", "<think>up</think>DOWN": "down", "up or down": None, "upright": None}
    assert {reply: read_move(reply) for reply in replies} == replies


def test_only_the_best_move_is_paid(model):
    chat, tasks = load_chat_format(str(model)), load_tasks(configure(*FEW), print)[1]
    episodes, _ = play(chat, Sampler(chat, lambda prompt: "up"), tasks, *FEW, "data.max_response_length=9")
    assert [each.reward for each in episodes] == [float(task.ground_truth == "up") for task in tasks] == [1, 0, 0, 0]


def test_the_scripted_policy_walks_to_the_goal_with_a_picture_at_each_step(model):
    episodes = demonstrate(load_chat_format(str(model)), [*FEW, "recipe.mode=walk"], 8)
    assert success(episodes) == 1
    assert_append_only(episodes)
    assert all(len(set(episode.steps[-1].prompt.images)) == len(episode.steps) for episode in episodes)


def test_it_trains_from_a_warm_start(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = [*FEW, f"model.path={model}", "trainer.total_training_steps=1", "data.train_batch_size=2"]
    assert main(["train", *expand([*small, "algorithm=sft", "trainer.default_local_dir=warm"])]) == 0
    further = ["model.path=warm", "recipe.mode=walk", "algorithm=gigpo", "trainer.default_local_dir=run"]
    assert main(["train", *expand([*small, *further])]) == 0
    assert read_metrics(tmp_path / "run")[1]["images/encoded"] >= 2
    assert "timing_s/images" in read_metrics(tmp_path / "run")[1]
