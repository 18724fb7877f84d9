import json

import pyarrow.parquet as pq
import pytest

from agent_r1 import AgentR1Error, Termination, train
from agent_r1.data.task_split import load_tasks
from recipes.gsm8k.data_preprocess import process_gsm8k
from recipes.gsm8k.reward_fn import compute_score
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.support import configure, play, read_rollouts, tool_call, write_jsonl

PROBLEM = {"question": "How many clips?", "answer": "48 + 24 = <<48+24=72>>72\n#### 72"}
FULL_TOOL = ["recipe.mode=tool", "recipe.prompt_style=full"]


def tasks_of(path, *overrides):
    return load_tasks(
        configure("recipe=gsm8k", f"data.train_files={path}", f"data.val_files={path}", *overrides), print
    )[0]


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("#### 1,000", "1000", 1),
        ("#### 1000", "1,000", 1),
        ("It costs $72.", "72", 1),
        ("#### 72.00", 72, 1),
        ("She has 72, which is a lot, really.", "72", 1),
        ("#### 72\nThat took 3 steps.", "72", 1),
        ("#### Step 1\nAdd.\n#### \n72 clips", "72", 1),
        (r"\boxed{\$1{,}250} for 5 days", "1250", 1),
        ("#### 48 + 24 = 72", "72", 1),
        ("#### Step 3: add\n48+24=72\n#### Final Answer\nShe sold 72 clips.", "72", 1),
        ("#### Step 3: add\nThat makes 72.", "72", 1),
        (r"It is $\boxed{72 \text{ clips}}$, where May = 24.", "72", 1),
        ("#### 3/4", "3", 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("#### -$10", "-10", 1),
        ("#### $−10", "-10", 1),
        ("Add up to 82-10", "10", 1),
        ("#### -10", "10", 0),
        ("#### 72.5", "72", 0),
        ("#### .72", "72", 0),
        ("#### 720", "72", 0),
        ("72 or 73", "72", 0),
        ("#### 72\n#### 71", "72", 0),
        ("No idea.", "72", 0),
        (tool_call("calc_gsm8k_reward", answer="72"), "72", 0),
    ],
)
def test_the_scorer_compares_numbers(reply, label, expected):
    assert compute_score("openai/gsm8k", reply, label) == expected


def test_every_reference_solution_scores_one_and_no_other_label_does(real_data):
    rows = [json.loads(line) for line in (real_data / "gsm8k/test.jsonl").read_text().splitlines()]
    labels = [int(row["answer"].split("#### ")[1].replace(",", "")) for row in rows]
    assert [task.ground_truth for task in tasks_of(real_data / "gsm8k/test.jsonl")] == list(map(str, labels))
    for shift, total in ((0, 1319), (1, 0)):
        assert (
            sum(compute_score("", row["answer"], label + shift) for row, label in zip(rows, labels, strict=True))
            == total
        )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("#### 7\n#### 1,072", 1),
        ("#### 1072" + " " * 291, 1),
        ("#### 1072" + " " * 292, 0),
        *(
            (reply, 0)
            for reply in ("It is 1072", r"\boxed{1072}", "####1072", "#### $1072", "#### 1072.", "#### 1072.0")
        ),
    ],
)
def test_strict_scoring_wants_verls_exact_form(chat, tmp_path, reply, expected):
    tasks = tasks_of(write_jsonl(tmp_path / "problems.jsonl", [{"question": "How many?", "answer": "#### 1,072"}]))
    settings = ["recipe=gsm8k", "data.max_response_length=512"]
    (strict,), _ = play(chat, [reply], tasks, *settings, "custom_reward_function.reward_kwargs.method=strict")
    (usual,), _ = play(chat, [reply], tasks, *settings)
    assert (strict.error, strict.reward, usual.reward) == (None, expected, 1)


def test_solutions_without_their_last_line_pass_only_the_usual_scoring(real_data):
    lines = (real_data / "gsm8k/test.jsonl").read_text().splitlines()
    solutions = [json.loads(line)["answer"].partition("#### ") for line in lines]
    assert sum(compute_score("", "".join(parts), parts[2], method="strict") for parts in solutions) == 1319
    for method, total in (("value", 1282), ("strict", 0)):
        assert sum(compute_score("", work, label, method=method) for work, _, label in solutions) == total


@pytest.fixture
def solve(chat, tmp_path):
    tasks = tasks_of(write_jsonl(tmp_path / "problems.jsonl", [PROBLEM]), *FULL_TOOL)

    def run(replies, is_validation=False):
        (episode,), prompts = play(chat, replies, tasks, "recipe=gsm8k", *FULL_TOOL, is_validation=is_validation)
        return episode, prompts

    return run


def test_the_tool_checks_and_only_the_answer_earns(solve):
    episode, prompts = solve([tool_call("calc_gsm8k_reward", answer=answer) for answer in ("71", 72)] + ["#### 72"])
    assert "Parsed answer: 71. Score: 0.0" in prompts[1] and "Parsed answer: 72. Score: 1.0" in prompts[2]
    assert [step.reward for step in episode.steps] == [0, 0, 1] and episode.is_correct


def test_tool_steps_cannot_be_farmed(solve):
    episode, _ = solve(lambda prompt: tool_call("calc_gsm8k_reward", answer="72") + "\n#### 72")
    assert (len(episode.steps), episode.reward, episode.termination) == (5, 0, Termination.MAX_STEPS)


def test_the_tool_is_no_oracle_in_validation(solve):
    _, prompts = solve([tool_call("calc_gsm8k_reward", answer="72"), "#### 72"], is_validation=True)
    assert "Parsed answer: 72" in prompts[1] and "Score:" not in prompts[1]


def test_an_answer_without_a_label_is_refused(tmp_path):
    with pytest.raises(AgentR1Error, match="line 2: the answer must be a number"):
        tasks_of(write_jsonl(tmp_path / "a.jsonl", [PROBLEM, {"question": "Why?", "answer": "Take 3 from 5"}]))


def test_preparing_and_training_from_the_hub(tmp_path, tiny_model):
    rows = {split: [PROBLEM | {"question": f"{split} {n}?"} for n in range(3)] for split in ("train", "test")}
    files = {f"main/{split}-00000-of-00001.parquet": parquet_bytes(own) for split, own in rows.items()}
    files["socratic/train-00000-of-00001.parquet"] = b"never read"
    settings = ["recipe=gsm8k", "algorithm=steppo", "profile=cpu", f"actor_rollout_ref.model.path={tiny_model}"]
    settings += [
        "data.max_response_length=4",
        "trainer.total_training_steps=1",
        f"trainer.default_local_dir={tmp_path}/run",
    ]
    with serve_dataset("openai/gsm8k", files, tmp_path / "cache") as python:
        assert python("-m", f"{process_gsm8k.__name__}_tool", "--local_save_dir", tmp_path).returncode == 0
        assert "3 training tasks" in python("-m", "agent_r1.trainer.main_agent_ppo", *settings).stdout
    row = pq.read_table(tmp_path / "test.parquet").to_pylist()[2]
    assert (row["agent_name"], row["reward_model"]["ground_truth"], row["extra_info"]["index"]) == (
        "gsm8k_tool",
        "72",
        2,
    )
    assert "calc_gsm8k_reward" in tasks_of(tmp_path / "test.parquet", *FULL_TOOL)[0].messages[0]["content"]
    assert "agent_name" not in tasks_of(tmp_path / "test.parquet")[0].metadata


def test_preparing_a_folder_of_the_real_files(real_data, tmp_path):
    process_gsm8k.main(["--source", str(real_data / "gsm8k"), "--local_save_dir", str(tmp_path)])
    assert [pq.read_metadata(tmp_path / f"{split}.parquet").num_rows for split in ("train", "test")] == [6000, 1319]


@pytest.mark.parametrize("mode", ["single", "tool"])
def test_the_ready_made_verl_parquet_trains_unchanged(real_data, tiny_model, tmp_path, mode):
    path = real_data / "gsm8k/verl_test_200.parquet"
    settings = [f"model.path={tiny_model}", f"data.train_files={path}", f"trainer.default_local_dir={tmp_path}"]
    settings += ["data={shuffle:false,max_prompt_length:2000,max_response_length:8}", "trainer.total_training_steps=1"]
    folder = train(configure("recipe=gsm8k", "algorithm=steppo", f"recipe.mode={mode}", FULL_TOOL[1], *settings))
    prompts = [row["prompt"][0]["content"] for row in pq.read_table(path).to_pylist()]
    for step in read_rollouts(folder, "train_000001"):
        assert prompts[int(step["task_id"].rpartition(":")[2]) - 1] in step["prompt_text"]
        assert ("<tools>" in step["prompt_text"]) == (mode == "tool")
