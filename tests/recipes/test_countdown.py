import ast
import operator
import random
from fractions import Fraction
from itertools import permutations, product

import pyarrow.parquet as pq
import pytest

from agent_r1 import Termination
from agent_r1.data.task_split import load_tasks
from recipes.countdown.data_preprocess import process_countdown
from recipes.countdown.puzzles import Puzzle, moves
from recipes.countdown.reward_fn import compute_score
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.support import configure, make_task, play

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def score(reply, numbers=(1, 2, 3), target=9):
    return compute_score("countdown", reply, {"target": target, "numbers": list(numbers)})


def python_value(text):
    """Python's own grammar as the independent reader."""

    def value(node):
        if isinstance(node, ast.Constant):
            return Fraction(node.value)
        return OPERATORS[type(node.op)](value(node.left), value(node.right))

    try:
        return value(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        return None


def tasks_of(*overrides):
    return load_tasks(configure("recipe=countdown", *overrides), print)


@pytest.mark.parametrize(
    "reply",
    [
        "(1+2)*3",
        " (1 + 2) × 3 = 9.\n",
        "<answer>\n(1+2)*3\n</answer>",
        "<ANSWER>3 x [2 + 1]</ANSWER>",
        "<answer>1+2+3</answer> no, wait: <answer>(1+2)*3</answer>",
        "I will use <answer> tags. <answer>(1+2)*3</answer>",
        r"<answer>1+2</answer> \boxed{(1+2)\times 3}",
        r"\boxed{1} <answer>$\left(1+2\right) \cdot 3$</answer>",
        r"<answer>\boxed{(1+2)*3}</answer>",
        r"\boxed{{(1+2)*3}}",
        r"\boxed{{(1+2)*3 = 9}}",
        r"\boxed{(1+2)*3} and a stray } or \boxed{ left open",
    ],
)
def test_what_a_person_would_accept(reply):
    assert score(reply) == 1


@pytest.mark.parametrize(
    ("answer", "numbers", "target", "expected"),
    [
        ("8/(3-8/3)", (3, 3, 8, 8), 24, 1),
        (r"\frac{8}{3 − \dfrac{8}{3}}", (3, 3, 8, 8), 24, 1),
        (r"12 ÷ 2 \div 3", (12, 2, 3), 2, 1),
        ("-1+2*3", (1, 2, 3), 5, 1),
        ("81*1", (1, 1, 1, 81), 81, 0.1),
        ("7/2", (2, 7), 3, 0.1),
        ("2**3+1", (1, 2, 3), 9, 0.1),
        ("7//2+1", (1, 2, 7), 4, 0.1),
        ("1.5*4", (1, 5, 4), 6, 0.1),
        ("99**98**97", (97, 98, 99), 1, 0.1),
        ("1 2 - 3", (12, 3), 9, 0.1),
        ("3*3", (1, 2, 3), 9, 0.1),
        ("1+2+3 = 9", (1, 2, 3), 9, 0.1),
        ("(1+2)*3 = 10", (1, 2, 3), 9, 0.1),
        ("5/(2-2)", (5, 2, 2), 5, 0.1),
        ("", (1, 2), 3, 0.1),
        ("__import__('os').getpid()", (1, 2), 3, 0.1),
        ("(" * 5000 + "1+2" + ")" * 5000, (1, 2), 3, 0.1),
        ("-" * 400 + "1+2", (1, 2), 3, 0.1),
        ("9" * 5000, (1, 2), 3, 0.1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_marked_answers(answer, numbers, target, expected):
    assert (
        score(f"<answer>{answer}</answer>", numbers, target)
        == score(rf"\boxed{{{answer}}}", numbers, target)
        == expected
    )


def test_without_an_answer_the_score_is_zero():
    assert [score(reply) for reply in ("", "I think (1+2)*3 works", "<answer>(1+2)*3", "1+2+")] == [0] * 4
    assert score("1+2+3") == 0.1


def test_the_scorer_agrees_with_pythons_grammar():
    rng = random.Random(0)
    solved = 0
    for _ in range(1500):
        numbers = rng.choices(range(10), k=4)
        parts = list(map(str, numbers))
        while len(parts) > 1:
            joined = f"{parts.pop()}{rng.choice('+-*/')}{parts.pop()}"
            parts.insert(rng.randint(0, len(parts)), rng.choice([joined, f"({joined})"]))
        value = python_value(parts[0])
        target = round(value or 0)
        assert score(parts[0], numbers, target) == (1 if value == target else 0.1)
        solved += value == target
    assert 300 < solved < 1300


def test_the_scorer_takes_any_text():
    pieces = [*"0123456789+-*/(){}=. x²٣\\", r"\frac", r"\boxed{", "<answer>", "</answer>"]
    rng = random.Random(0)
    assert {score("".join(rng.choices(pieces, k=rng.randrange(12)))) for _ in range(20000)} <= {0, 0.1, 1}


def test_generated_puzzles_are_solvable_repeatable_and_disjoint():
    train, val = tasks_of()
    keys = [Puzzle.from_row(task.metadata).key for task in train + val]
    assert len(set(keys)) == len(keys) == 8500
    assert tasks_of()[1] == val != tasks_of("recipe.data_seed=1")[1]
    for target, *numbers in keys[::100]:
        candidates = product(("({}{}{}){}{}", "{}{}({}{}{})"), permutations(numbers), "+-*/", "+-*/")
        assert any(python_value(shape.format(a, x, b, y, c)) == target for shape, (a, b, c), x, y in candidates)


def test_preparing_from_the_hub(tmp_path):
    rows = [{"target": target, "nums": nums} for target in range(10) for nums in ([1, 2, 3], [3, 2, 1], [1, 2, 3, 4])]
    files = {"data/train-00000-of-00001.parquet": parquet_bytes(rows)}
    command = ["-m", process_countdown.__name__, "--local_save_dir", tmp_path, "--numbers", "3"]
    with serve_dataset("someone/else", files, tmp_path / "cache") as python:
        assert "Cannot download" in python(*command).stderr and not list(tmp_path.glob("*.parquet"))
    with serve_dataset(process_countdown.REPOSITORY, files, tmp_path / "cache") as python:
        assert python(*command).returncode == 0
    targets = [pq.read_table(tmp_path / f"{split}.parquet")["target"].to_pylist() for split in ("train", "test")]
    assert targets == [list(range(8)), [8, 9]]
    for style, messages in (("short", 8), ("reasoning", 1)):
        train, _ = tasks_of(f"data.train_files={tmp_path}/train.parquet", f"recipe.prompt_style={style}")
        assert len(train[0].messages) == messages


def test_the_real_rows_read_alike_in_each_format(real_data, tmp_path):
    def read(name):
        path = real_data / "countdown" / name
        return tasks_of(f"data.train_files={path}", f"data.val_files={path}")[0]

    parquet, jsonl, verl = (
        [task.ground_truth for task in read(name)]
        for name in ("train.parquet", "train.jsonl", "verl_train_200.parquet")
    )
    assert len(parquet) == 8000 and jsonl == parquet and verl == parquet[:200]
    assert "<think>" in read("verl_train_200.parquet")[0].messages[0]["content"]
    process_countdown.main(["--source", str(real_data / "countdown/train.jsonl"), "--local_save_dir", str(tmp_path)])
    assert [pq.read_metadata(tmp_path / f"{split}.parquet").num_rows for split in ("train", "test")] == [7483, 500]


def play_stepwise(chat, replies, target=36, nums=(79, 17, 60)):
    (episode,), prompts = play(
        chat,
        replies,
        [make_task(target=target, nums=nums)],
        "recipe=countdown",
        "recipe.mode=stepwise",
        "data.max_response_length=64",
    )
    return episode, prompts


def test_stepwise_rewards_the_last_move_and_anchors_on_what_remains(chat):
    episode, prompts = play_stepwise(chat, ["79-60", "<answer>17 + 19 = 36</answer>"])
    assert [(step.anchor, step.reward) for step in episode.steps] == [("17 60 79", 0), ("17 19", 1)]
    assert episode.is_correct and episode.termination == Termination.ENV_DONE and "36 from 19 17" in prompts[1]
    lost, _ = play_stepwise(chat, ["79-60", "19-17"])
    assert (lost.reward, lost.is_correct) == (0.1, False)


@pytest.mark.parametrize("move", ["79-79", "60-79", "79/60", "79-60+17", "79", "80-60", "79-60=36", "pass", "17/0"])
def test_an_illegal_move_ends_the_game_with_nothing(chat, move):
    episode, _ = play_stepwise(chat, [move])
    assert (len(episode.steps), episode.reward, episode.metrics["illegal_move"]) == (1, 0, 1)


def test_each_listed_move_is_legal_in_the_environment(chat):
    listed = list(moves([6, 3, 3]))
    assert len(listed) == 12
    for move, remaining in listed:
        episode, _ = play_stepwise(chat, [move, "pass"], nums=[6, 3, 3])
        assert episode.steps[1].anchor.split() == list(map(str, sorted(remaining)))
