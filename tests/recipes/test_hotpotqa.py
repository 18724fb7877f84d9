"""The HotpotQA recipe from the policy's side: rewards, episodes and training."""

import asyncio
import json
import re
import shutil

import pytest
from transformers import AutoModelForCausalLM

from agent_r1 import cli
from agent_r1.chat import hermes
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import ConfigError
from recipes.hotpotqa.env.encoder import Encoder
from recipes.hotpotqa.env.retriever import Retriever
from recipes.hotpotqa.reward_fn import compute_score
from tests.helpers import tiny
from tests.helpers.hotpotqa import RECORDS, build, record, save_encoder, write_raw
from tests.helpers.support import ALGORITHMS, configure, expand, play, read_metrics, tool_call, write_jsonl
from tests.helpers.updates import Harness, train_on


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), [*RECORDS, record(99)])


@pytest.fixture(scope="module")
def data_dir(encoder, tmp_path_factory):
    return build(write_raw(tmp_path_factory.mktemp("raw")), tmp_path_factory.mktemp("data"), encoder)


def settings(data_dir, *more):
    sizes = "data={max_prompt_length:3500,max_response_length:400,val_max_samples:-1}"
    return [
        "recipe=hotpotqa",
        f"recipe.data_dir={data_dir}",
        "recipe.top_k=2",
        "recipe.prompt_style=short",
        sizes,
        *more,
    ]


def tasks_of(overrides):
    return load_tasks(configure(*overrides), print)


def reader(prompt):
    """An expert that knows nothing but its prompt."""
    book = re.search(r"Question: .*(Book\d+)", prompt)[1]
    if not (author := re.search(rf"\[{book}\] .*(Author\d+)", prompt)):
        return tool_call("search", query=book)
    if not (town := re.search(rf"\[{author[1]}\] Born in (\w+)", prompt)):
        return tool_call("search", query=author[1])
    return f"<answer>{town[1]}</answer>"


@pytest.mark.parametrize(
    ("reply", "label", "aliases", "match", "f1"),
    [
        ("<answer>The  Eiffel Tower!</answer>", "eiffel tower", None, 1, 1),
        ("<answer>Rome</answer> no, <ANSWER>\nParis\n</Answer>", "Paris", None, 1, 1),
        ("Between <answer> tags: <answer>Paris</answer>", "Paris", None, 1, 1),
        ("paris.", "Paris", None, 1, 1),
        ("<answer>Paris, France</answer>", "Paris", None, 0, 2 / 3),
        ("<answer>USA</answer>", "United States", ["U.S.A."], 1, 1),
        ("<answer>yes and no</answer>", "yes", None, 0, 0),
        ("<answer></answer>", "The The", None, 0, 0),
        ("<answer>the the</answer>", "The The", None, 1, 1),
        ("<answer>Caf\u00e9</answer>", "cafe\u0301", None, 1, 1),
        ("<answer>1984</answer>", 1984, None, 1, 1),
        (f"<answer>Paris</answer>{tool_call('search', query='x')}", "Paris", None, 0, 0),
    ],
)
def test_exact_match_is_the_reward_and_f1_a_metric(reply, label, aliases, match, f1):
    assert compute_score("", reply, label, {"answers": aliases}) == {
        "score": match,
        "acc": match,
        "f1": pytest.approx(f1),
    }


@pytest.mark.parametrize(("first_search", "rewards"), [(True, [0, 1]), (False, [0, 0, 1])])
def test_an_expert_earns_full_reward_by_searching(chat, data_dir, first_search, rewards):
    overrides = settings(data_dir, f"recipe.force_first_search={first_search}")
    episodes, seen = play(chat, reader, tasks_of(overrides)[0], *overrides)
    assert [[step.reward for step in episode.steps] for episode in episodes] == [rewards] * 20
    assert all(episode.is_correct and episode.metrics["f1"] == 1 for episode in episodes)
    assert any("(none yet)" in prompt for prompt in seen) != first_search


@pytest.mark.parametrize(
    ("reply", "ending"), [("<answer>Atlantis</answer>", "env_done"), (tool_call("search", query="Novel"), "max_steps")]
)
def test_a_wrong_policy_earns_nothing_and_counts_in_f1(chat, data_dir, reply, ending):
    episodes, seen = play(chat, lambda prompt: reply, tasks_of(settings(data_dir))[1], *settings(data_dir))
    assert {(episode.reward, episode.metrics["f1"], episode.termination) for episode in episodes} == {(0, 0, ending)}
    assert ("no searches left" in seen[-1]) == (ending == "max_steps") and seen[-1].count("[Novel]") <= 1


def test_an_expert_answers_the_real_questions_once_it_has_the_evidence(chat, real_data, tmp_path):
    source = real_data / "hotpotqa/hotpot_dev_distractor_v1.json"
    *records, trained = json.loads(source.read_text())[:41]
    build(write_raw(tmp_path / "raw", [trained], records), tmp_path, save_encoder(tmp_path / "encoder", records))
    by_question = {each["question"].strip(): each for each in records}

    def expert(prompt):
        asked = by_question[prompt.rpartition("Question: ")[2].partition("<|im_end|>")[0]]
        context, passages = dict(asked["context"]), prompt.partition("Searched so far")[0]
        needed = [(title, context[title][line].strip()) for title, line in asked["supporting_facts"]]
        missing = dict.fromkeys(title for title, sentence in needed if sentence not in passages)
        calls = [tool_call("search", query=f"{title} {context[title][0][:60]}") for title in missing]
        return "\n".join(calls) or f"<answer>{asked['answer']}</answer>"

    overrides = settings(tmp_path, "recipe.passage_characters=1200", "recipe.top_k=3", "data.max_prompt_length=12000")
    roomy = type(chat)(chat.tokenizer, chat.eos_ids)
    episodes, _ = play(roomy, expert, tasks_of(overrides)[1], *overrides, is_validation=True)
    assert [episode.reward for episode in episodes] == [1] * 40
    assert sum(len(episode.steps) > 1 for episode in episodes) >= 10


def test_concurrent_episodes_equal_serial_ones(chat, data_dir, tmp_path):
    def transcripts(concurrency):
        overrides = settings(shutil.copytree(data_dir, tmp_path / str(concurrency)), "rollout.n=2")
        episodes, _ = play(chat, reader, tasks_of(overrides)[0][:8], *overrides, f"agent.max_concurrency={concurrency}")
        return [[(step.prompt_ids, step.response_ids, step.anchor) for step in each.steps] for each in episodes]

    together = transcripts(16)
    assert together == transcripts(1) and [len(steps) for steps in together] == [2] * 16


def test_the_call_that_the_prompt_shows_works(chat, data_dir):
    def copier(prompt):
        return prompt.rpartition("search:\n")[2].partition("\nOtherwise")[0].replace("words to look for", "Author7")

    (episode,), seen = play(chat, copier, tasks_of(settings(data_dir))[0][:1], *settings(data_dir, "agent.max_steps=2"))
    assert '{"name": "search", "arguments": {"query": "words to look for"}}' in seen[0]
    assert "Town7" not in seen[0] and "[Author7] Born in Town7." in seen[1]
    assert episode.metrics["malformed_tool_calls"] == 0


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (hermes.OPEN + '{"name": "search", "argu', "not valid JSON"),
        (tool_call("search", query=" "), "wrong arguments"),
        (tool_call("browse", query="x"), "there is no tool 'browse'"),
        (tool_call("search", query="x") * 5, "only the first 4"),
    ],
)
def test_a_faulty_call_is_explained_once_and_the_episode_goes_on(chat, data_dir, call, complaint):
    replies = [call, tool_call("wiki_search", query="Author0 \ud800"), "<answer>Town0</answer>"]
    (episode,), seen = play(chat, replies, tasks_of(settings(data_dir))[0][:1], *settings(data_dir))
    assert complaint in seen[1] and complaint not in seen[2] and "Born in Town0" in seen[2]
    assert (episode.reward, episode.metrics["malformed_tool_calls"]) == (1, 1)


def test_a_full_prompt_keeps_the_best_hits(chat, data_dir):
    overrides = settings(data_dir, "recipe.top_k=40", "data.max_prompt_length=1200")
    (episode,), seen = play(chat, reader, tasks_of(overrides)[0][:1], *overrides)
    assert episode.reward == 1 and all(2 < len(step.anchor.split()) < 40 for step in episode.steps)


def test_a_dead_retriever_fails_the_episode_and_is_tried_again(chat, data_dir, monkeypatch):
    overrides = settings(data_dir, "recipe.top_k=4")
    tasks = tasks_of(overrides)[0][:2]
    play(chat, reader, tasks[:1], *overrides)
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "queries", lambda *_: 1 / 0)
        for policy, task in ((reader, tasks[1]), ([tool_call("search", query="new")], tasks[0])):
            (episode,), _ = play(chat, policy, [task], *overrides)
            assert "ZeroDivisionError" in episode.error and not episode.steps
    assert play(chat, reader, tasks[1:], *overrides)[0][0].reward == 1


@pytest.mark.parametrize("first_search", [True, False])
def test_a_search_that_hangs_fails_the_episode(chat, data_dir, monkeypatch, first_search):
    monkeypatch.setattr(Retriever, "search", lambda *_: asyncio.Event().wait())
    overrides = settings(data_dir, "recipe.search_timeout=0.01", f"recipe.force_first_search={first_search}")
    (episode,), _ = play(chat, reader, tasks_of(overrides)[0][:1], *overrides)
    assert episode.termination == "timeout" and "0.01 s" in episode.error


def test_each_data_set_searches_its_own_corpus(chat, data_dir, encoder, tmp_path):
    own = shutil.copytree(data_dir, tmp_path / "data")
    paragraphs = [{"title": title, "paragraph_text": " ".join(text)} for title, text in record(99)["context"]]
    musique = {"id": "2hop", "question": record(99)["question"], "answer": "The town", "answer_aliases": ["Town99"]}
    musique |= {"paragraphs": paragraphs, "question_decomposition": []}
    build(write_jsonl(tmp_path / "musique_ans_v1.0_dev.jsonl", [musique]), own, encoder, "--dataset", "musique")
    wiki = json.loads(json.dumps(record(0) | {"evidences": []}).replace("Town0", "Town5"))
    build(write_jsonl(tmp_path / "dev.json", [wiki]), own, encoder, "--dataset", "2wikimultihopqa")
    overrides = settings(own, "recipe.cross_eval=[musique,2wikimultihopqa]", "data.val_max_samples=3")
    episodes, _ = play(chat, reader, tasks_of(overrides)[1], *overrides, is_validation=True)
    scores = {episode.task.data_source: episode.reward for episode in episodes}
    assert scores == {"hotpotqa_distractor": 1, "musique": 1, "2wikimultihopqa": 1}
    with pytest.raises(ConfigError, match="Did you mean 'musique'"):
        tasks_of(settings(own, "recipe.cross_eval=[music]"))


@pytest.mark.parametrize("algorithm", ["grpo", "gigpo"])
def test_an_update_makes_the_experts_actions_more_likely(tiny_model, chat, data_dir, algorithm):
    overrides = settings(data_dir, f"algorithm={algorithm}", "actor.optim.lr=1e-3", "model.train_only=[]")
    tasks = tasks_of(overrides)[0][:2]
    good, bad = (play(chat, policy, tasks, *overrides)[0] for policy in (reader, lambda prompt: "I do not know."))
    for episode in bad:
        episode.id += "-wrong"
    harness = Harness(tiny_model, chat, *overrides)

    plain = AutoModelForCausalLM.from_pretrained(tiny_model)

    def likelihoods(episodes):
        plain.load_state_dict(harness.model.state_dict())
        steps = [step for episode in episodes for step in episode.steps]
        return [tiny.plain_logprobs(plain, step.prompt_ids, step.response_ids).sum().item() for step in steps]

    before = likelihoods(good), likelihoods(bad)
    train_on(harness.updater, [*good, *bad], 1)
    assert all(new > old for new, old in zip(likelihoods(good), before[0], strict=True))
    assert sum(likelihoods(bad)) < sum(before[1])


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_composes_on_every_profile(algorithm, profile):
    config = configure("recipe=hotpotqa", f"algorithm={algorithm}", f"profile={profile}")
    encoder = config.actor_rollout_ref.rollout.agent.flow_args["embedding_model_name"]
    assert encoder == ("BAAI/bge-large-en-v1.5" if profile == "cluster" else None)


def test_from_raw_files_to_a_finished_run(tiny_model, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--source", str(write_raw(tmp_path / "raw")), "--embedding_model_name", encoder]
    assert cli.main(["dataset", "pull", "hotpotqa", *options]) == 0
    small = [f"model.path={tiny_model}", "data={train_batch_size:2,max_response_length:4}", "rollout.n=2"]
    small += ["trainer={total_training_steps:2,default_local_dir:run}"]
    assert cli.main(["train", "recipe=hotpotqa", *expand(small)]) == 0
    last = read_metrics(tmp_path / "run")[2]
    assert last["rollout/errors"] == 0 and "val-aux/hotpotqa_distractor/f1/mean@1" in last
