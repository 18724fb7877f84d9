"""Each recipe's scripted policy, through the real flow on the real samples, and the compact style that it plays in."""

import asyncio
import json
import re
from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest

from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.registry import load_module, load_object
from agent_r1.services.managed import stop_services
from agent_r1.trainer.advantages import _trajectories, training_steps
from recipes.countdown.prompts import whole_puzzle
from recipes.countdown.puzzles import Puzzle
from recipes.webshop.data_preprocess.process_webshop import build
from tests.helpers import hotpotqa, paper_search
from tests.helpers.support import configure, make_task, play, tool_call
from tests.helpers.webshop import needs_shop

ROOMY = "data={max_prompt_length:4000,max_response_length:900}"


@pytest.fixture(scope="module", autouse=True)
def services():
    yield
    stop_services()


def training_tasks(overrides):
    return load_tasks(configure(*overrides), print)[0]


def demonstrate(chat, overrides, count):
    config = configure("algorithm=sft", ROOMY, *overrides)
    for module in config.imports:
        load_module(module)
    runner = EpisodeRunner(config, chat, None, demonstrator=load_object(config.data.demonstrator))
    episodes = asyncio.run(runner.run(training_tasks(overrides)[:count]))
    assert [episode.traceback for episode in episodes if episode.error] == []
    return episodes


def success(episodes):
    return fmean(episode.is_correct for episode in episodes)


def assert_append_only(episodes):
    pairs = [pair for episode in episodes for pair in pairwise(episode.steps)]
    assert pairs
    for step, following in pairs:
        so_far = step.prompt_ids + step.response_ids
        assert following.prompt_ids[: len(so_far)] == so_far


def texts(chat, episode):
    return [(chat.decode(step.prompt_ids), step.model_response) for step in episode.steps]


@pytest.fixture(scope="module")
def shop(real_data, tmp_path_factory):
    build(real_data / "webshop", folder := tmp_path_factory.mktemp("shop"))
    return ["recipe=webshop", f"recipe.data_dir={folder}"]


@needs_shop
def test_webshop_validates_on_products_that_no_training_goal_asks_for(shop):
    train, val = ([task.ground_truth["asin"] for task in split] for split in load_tasks(configure(*shop), print))
    assert not set(train) & set(val) and len(set(val)) == len(val) > 90 and len(set(train)) > 200


@needs_shop
def test_the_shopper_mostly_succeeds_with_words_of_the_instruction(chat, shop):
    episodes = demonstrate(chat, shop, 16)
    assert success(episodes) > 0.7
    assert_append_only(episodes)
    for episode in episodes:
        words = re.findall(r"\w+", episode.steps[0].model_response.removeprefix("search["))
        assert set(words) <= set(re.findall(r"\w+", episode.task.instruction))
    assert success(demonstrate(chat, [*shop, "recipe.prompt_style=short", "agent.max_steps=10"], 6)) > 0.5


@needs_shop
def test_the_compact_shop_takes_calls_and_refuses_what_it_does_not_list(chat, shop):
    replies = [tool_call("env_step", command="search[shirt]"), "click[9]", "Hello", "click[2]", "click[Buy Now]"]
    (episode,), prompts = play(chat, replies, training_tasks(shop)[:1], *shop, ROOMY)
    counts = [episode.metrics[name] for name in ("refused_commands", "malformed_tool_calls", "purchases")]
    assert counts == [1, 1, 1] and prompts[-1].count("Invalid") == 2 and "\n[4] " in prompts[1]


@pytest.mark.parametrize("style", ["mode=single", "mode=tool", "mode=tool prompt_style=full"])
def test_the_gsm8k_player_follows_the_solution(chat, real_data, style):
    overrides = ["recipe=gsm8k", f"data.train_files={real_data}/gsm8k/train.jsonl"]
    overrides.append(f"data.val_files={real_data}/gsm8k/test.jsonl")
    episodes = demonstrate(chat, overrides + [f"recipe.{each}" for each in style.split()], 40)
    if style == "mode=tool":
        assert [step.model_response for step in episodes[0].steps] == ["48/2=24\n48+24=72\ncheck[72]", "#### 72"]
        assert "Parsed answer: 72. Score: 1.0." in texts(chat, episodes[0])[1][0] and success(episodes) > 0.8
        assert_append_only(episodes)
    else:
        assert success(episodes) == 1


def test_the_hotpotqa_player_searches_only_for_what_it_has_read(chat, real_data, tmp_path):
    records = json.loads((real_data / "hotpotqa/hotpot_train_v1.1.json").read_text())[:44]
    encoder = hotpotqa.save_encoder(tmp_path / "encoder", records)
    folder = hotpotqa.build(
        hotpotqa.write_raw(tmp_path / "raw", records[:40], records[40:]), tmp_path / "data", encoder
    )
    overrides = ["recipe=hotpotqa", f"recipe.data_dir={folder}"]
    episodes = demonstrate(chat, overrides, 40)
    assert success(episodes) > 0.4
    assert_append_only(episodes)
    for prompt, reply in (turn for episode in episodes for turn in texts(chat, episode)):
        if reply.startswith("search["):
            assert reply.removeprefix("search[")[:-1] in prompt
    assert success(demonstrate(chat, [*overrides, "recipe.prompt_style=short"], 10)) > 0.2


@pytest.mark.parametrize("style", ["compact", "short"])
def test_the_paper_player_finds_answers_that_it_was_not_told(chat, real_data, tmp_path, style):
    folder = paper_search.prepare(tmp_path, "--source", real_data / "paper_search", "--answerable")
    overrides = ["recipe=paper_search", f"recipe.data_dir={folder}", "recipe.reward=labels"]
    episodes = demonstrate(chat, [*overrides, f"recipe.prompt_style={style}"], 16)
    assert fmean(episode.reward > 0 for episode in episodes) > 0.2
    assert not any(episode.metrics["refused_calls"] or episode.metrics["malformed_tool_calls"] for episode in episodes)
    if style == "compact":
        assert_append_only(episodes)


@pytest.mark.parametrize(
    ("settings", "count"),
    [("numbers=4", 60), ("mode=stepwise", 20), ("mode=solver_judge", 3), ("prompt_style=reasoning", 3)],
)
def test_the_countdown_player_solves_the_puzzles(chat, settings, count):
    assert success(demonstrate(chat, ["recipe=countdown", f"recipe.{settings}"], count)) == 1


def test_a_judge_copies_a_calculators_line_and_is_compared_on_the_same_candidates(chat):
    overrides = ["recipe=countdown", "recipe.mode=solver_judge", "rollout.n=2", "data.max_prompt_length=1000"]
    task = make_task(truth={"target": 36, "numbers": [79, 60, 17]}, target=36, nums=[79, 60, 17])
    task.messages[:] = whole_puzzle(Puzzle(36, (79, 60, 17)), "compact")
    solvers = iter(["79-60+17", "79+60-17", "79+60+17", "79+60+17"])
    verdicts = iter(["36=79-60+17", "122=79+60-17", "36=17+79-60", "36=79-60+17"])

    def policy(prompt):
        asked = prompt.rpartition("79=41+23+15")[2]
        return next(solvers) if "Target: 36" not in prompt else next(verdicts) if "36=" in asked else "36=79-60+17"

    episodes, _ = play(chat, policy, [task], *overrides, "agent.max_concurrency=1")
    assert [episode.metrics.get("judge_acc_one_right") for episode in episodes] == [0.5, None]
    sizes = Counter(each.group for each in _trajectories(training_steps(episodes), AlgorithmConfig()))
    assert list(sizes.values()) == [4, 4, 4]
