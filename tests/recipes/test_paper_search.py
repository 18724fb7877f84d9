"""The paper_search recipe from the policy's side: rewards, episodes, training and inference."""

import json
import os
import signal
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BertConfig

from agent_r1 import cli
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS
from agent_r1.services import http
from agent_r1.services.managed import running_services, stop_services
from agent_r1.trainer.metrics import validation_metrics
from recipes.paper_search.inference import evaluation, run
from recipes.paper_search.paper_search_agent_flow import PaperSearchAgentFlow
from recipes.paper_search.settings import Settings
from tests.helpers import tiny
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.paper_search import (
    QUERIES,
    classify,
    expert,
    json_server,
    off_topic,
    paper_id,
    prepare,
    settings,
    validation_tasks,
    write_raw,
)
from tests.helpers.support import ALGORITHMS, configure, expand, play, read_metrics, registered, tool_call, write_jsonl
from tests.helpers.updates import Harness, train_on

SEARCH = tool_call("search", query="volcanoes")
EXPAND = tool_call("expand", paper_id=paper_id("2001", "volcanoes"))


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    yield prepare(tmp_path_factory.mktemp("data"), "--source", write_raw(tmp_path_factory.mktemp("raw")))
    stop_services()


@pytest.fixture
def selector(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.001)
    with json_server(classify) as server:
        yield server


@pytest.fixture
def overrides(data_dir, selector):
    return settings(data_dir, f"recipe.selector_url={selector.url}")


@pytest.fixture
def play_one(chat, overrides):
    def play_one(replies, *more):
        (episode,), seen = play(chat, replies, validation_tasks(overrides)[:1], *overrides, *more)
        return episode, seen

    return play_one


def rewards(episode):
    assert not episode.error, episode.traceback
    return pytest.approx([step.reward for step in episode.steps])


@pytest.mark.parametrize(("reward", "total"), [("selector", 1.7), ("labels", 3)])
def test_fixed_queries_with_an_oracle_give_the_same_tasks_and_figures_twice(chat, overrides, reward, total):
    def validate():
        tasks = validation_tasks([*overrides, "data.val_max_samples=20"])
        episodes, _ = play(chat, expert, tasks, *overrides, f"recipe.reward={reward}", is_validation=True)
        return [task["extra_info"]["qid"] for task in tasks], validation_metrics(episodes, 1)

    ids, metrics = validate()
    assert (ids, metrics) == validate() and ids == [query["qid"] for query in QUERIES]
    assert metrics["val-core/bytedance/pasa/acc/mean@1"] == 1
    figures = [metrics[f"val-aux/bytedance/pasa/{name}/mean@1"] for name in ("recall", "precision", "f1", "reward")]
    assert figures == pytest.approx([1, 1, 1, total])


@pytest.mark.parametrize("reward", ["selector", "labels"])
def test_a_wrong_policy_earns_nothing_and_pays_for_repeats(play_one, reward):
    episode, _ = play_one(off_topic, f"recipe.reward={reward}")
    assert rewards(episode) == [0, -0.5, -0.5] and episode.metrics["recall"] == 0 and not episode.is_correct


@pytest.mark.parametrize(
    ("replies", "more", "expected"),
    [
        ([SEARCH, EXPAND, "Done"], [], [0.9, 0.8, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.reward_top_k=1"], [0.9, 0.5, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.use_discrete_reward=true"], [1, 1, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe={search_cost:0.1,expand_cost:0.2}"], [0.8, 0.6, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.pool_threshold=0.4"], [0.9, 0.5, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.citations_limit=0"], [0.9, 0.5, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.cutoff_date=2021-01-31"], [0.9, 0.5, 0]),
        ([SEARCH, EXPAND, "Done"], ["recipe.cutoff_date=20300101"], [0.9, 0.8, 0]),
        ([SEARCH + tool_call("search", query=" Volcanoes"), EXPAND * 2, EXPAND], [], [0.4, 0.3, -0.5]),
        ([SEARCH + EXPAND, tool_call("expand", paper_id="arXiv:2001.00010v3"), "Done"], [], [0.4, 0.8, 0]),
        (
            [SEARCH, tool_call("search", query="volcanoes \ud800\0 AND ("), "Done"],
            ["recipe.search_cost=0.1"],
            [0.8, 0, 0],
        ),
    ],
)
def test_what_calls_earn(play_one, replies, more, expected):
    assert rewards(play_one(replies, *more)[0]) == expected


@pytest.mark.parametrize("slow", ["volcanoes", "lava"])
def test_a_shared_paper_goes_to_the_first_call_whichever_ends_first(play_one, selector, slow):
    def record(name, title):
        return {"paperId": name, "title": f"{title} volcanoes", "year": 2000}

    found = {"volcanoes": [record("a", "A survey of"), record("b", "Origins of")]}
    found["lava"] = [record("a", "A survey of"), record("c", "Beyond")]
    scored = threading.Event()

    def search(request):
        assert request.params["query"] != slow or scored.wait(60)
        return {"data": found.get(request.params["query"], [])}

    selector.answer = lambda request: (request.body and scored.set()) or classify(request)
    with json_server(search) as papers:
        replies = [SEARCH + tool_call("search", query="lava"), "Done"]
        episode, seen = play_one(replies, f"recipe.paper_url={papers.url}", "recipe.reward_top_k=1")
    assert rewards(episode) == [1.2, 0]
    assert 'search("volcanoes"): 2 new papers\nsearch("lava"): 1 new papers' in seen[1]


def test_a_group_shares_its_scores_and_equals_serial_episodes(chat, overrides, selector):
    def transcripts(concurrency):
        more = "rollout.n=4", f"agent.max_concurrency={concurrency}"
        episodes, _ = play(chat, expert, validation_tasks(overrides)[:2], *overrides, *more)
        return [[(step.prompt_ids, step.reward, step.anchor) for step in each.steps] for each in episodes]

    together = transcripts(8)
    assert sorted(len(request.body["input"]) for request in selector.requests if request.body) == [1, 1, 2, 2]
    assert together == transcripts(1)


def test_labels_never_reach_the_prompt(chat, data_dir, tmp_path):
    def prompts(answers):
        file = write_jsonl(tmp_path / "queries.jsonl", [QUERIES[0] | {"answer_arxiv_id": answers}])
        overrides = settings(data_dir, "recipe.reward=labels", f"data.val_files={file}")
        return play(chat, expert, validation_tasks(overrides), *overrides)[1]

    assert prompts(["2101.00010"]) == prompts(["1901.00010"])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (tool_call("search", query="--"), "wrong arguments"),
        (tool_call("expand", paper_id=2001.0001), "not of type 'string'"),
        ("".join(tool_call("search", query=letter) for letter in "uvwxyz"), "only the first 5"),
    ],
)
def test_a_faulty_call_is_explained_once_and_the_episode_goes_on(play_one, call, complaint):
    episode, seen = play_one([call, SEARCH, "Done"])
    assert rewards(episode) == [0, 0.9, 0] and complaint in seen[1] and complaint not in seen[2]


def test_a_full_prompt_loses_abstracts_and_then_the_worst_papers(play_one):
    def last_prompt(*more):
        episode, seen = play_one([SEARCH, EXPAND, "Done"], "recipe={abstract_words:400,prompt_style:reasoning}", *more)
        return seen[2], len(episode.steps[2].prompt_ids)

    whole, length = last_prompt()
    assert "We review research on volcanoes." in whole and whole.index("Origins") < whole.index("Beyond")
    shorter = [last_prompt(f"data.max_prompt_length={length + spare}")[0] for spare in range(0, 121, 30)]
    assert any("Beyond" in prompt and "We review" not in prompt for prompt in shorter)
    assert any("Origins" in prompt and "Beyond" not in prompt for prompt in shorter)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, {"error": "out of memory"}), "out of memory"),
        ({"data": [{"index": 0, "probs": [3.2]}]}, "gives probabilities"),
        ({"data": [{"index": 0, "probs": [float("nan")]}]}, "gives probabilities"),
        ({"data": []}, "one result for each"),
    ],
)
def test_a_faulty_selector_fails_the_episode_and_is_asked_again(chat, overrides, selector, reply, cause):
    replies = [reply] * (4 if isinstance(reply, tuple) else 1)
    selector.answer = lambda request: replies.pop() if request.body and replies else classify(request)
    tasks = validation_tasks(overrides)[:1]
    (failed, fine), _ = play(chat, expert, tasks, *overrides, "rollout.n=2", "agent.max_concurrency=1")
    assert cause in failed.error and not failed.steps and fine.reward == pytest.approx(1.7)


def test_a_selector_of_ones_own_gets_its_prompt_and_its_order_of_classes(play_one, selector):
    selector.answer = lambda request: {"data": [{"index": 0, "probs": [0.25, 0.75]}]}
    own = "recipe={selector_prompt:'{title} {x} | {query}',selector_last_class:relevant,selector_model:mine}"
    assert rewards(play_one([SEARCH, "Done"], own)[0]) == [0.75, 0]
    assert selector.requests[-1].body == {
        "model": "mine",
        "input": ["A survey of volcanoes {x} | Which papers review research on volcanoes?"],
    }


def test_serper_finds_arxiv_papers_that_the_paper_service_describes(play_one, monkeypatch):
    links = ["arxiv.org/pdf/2001.00010v2.pdf", "arxiv.org/abs/2001.00010?context=cs", "arxiv.org/list/cs"]
    links += ["arxiv.org/abs/2401.00010", "arxiv.org/abs/1111.1111", "example.org/abs/1901.00010"]
    monkeypatch.setenv("SERPER_API_KEY", "secret")
    with json_server(lambda request: {"organic": [{"link": f"https://{link}"} for link in links]}) as serper:
        source = "recipe.search_source=serper", f"recipe.serper_url={serper.url}"
        episode, _ = play_one([SEARCH, "Done"], *source)
        assert rewards(episode) == [0.9, 0] and episode.metrics["papers"] == 1
        (request,) = serper.requests
        assert (request.path, request.headers["X-API-KEY"]) == ("/search", "secret")
        assert request.body == {"q": "volcanoes site:arxiv.org before:2023-06-15", "num": 10}
        monkeypatch.delenv("SERPER_API_KEY")
        assert "$SERPER_API_KEY" in play_one([SEARCH], *source)[0].error


@pytest.mark.parametrize("algorithm", ["grpo", "gigpo"])
def test_an_update_makes_the_experts_actions_more_likely(tiny_model, chat, overrides, algorithm):
    overrides += [f"algorithm={algorithm}", "actor.optim.lr=1e-3", "model.train_only=[]", "agent.max_steps=2"]
    tasks = validation_tasks(overrides)[:1]
    good, bad = (play(chat, policy, tasks, *overrides)[0][0] for policy in (expert, lambda prompt: "No idea."))
    bad.id += "-wrong"
    harness, plain = Harness(tiny_model, chat, *overrides), AutoModelForCausalLM.from_pretrained(tiny_model)

    @torch.no_grad()
    def likelihoods():
        plain.load_state_dict(harness.model.state_dict())
        steps = [*good.steps, *bad.steps]
        return torch.stack([tiny.plain_logprobs(plain, step.prompt_ids, step.response_ids).sum() for step in steps])

    before = likelihoods()
    train_on(harness.updater, [good, bad], 1)
    assert (likelihoods() > before).tolist() == [True, True, False]


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_composes_on_every_profile(algorithm, profile):
    config = configure("recipe=paper_search", f"algorithm={algorithm}", f"profile={profile}")
    arguments = config.actor_rollout_ref.rollout.agent.flow_args
    assert Settings.checked(arguments) and {"name": "paper_search", **arguments} == config.recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe.search_top_k=101", "recipe.search_top_k: .* 100"),
        ("recipe.cutoff_date=01/02/2024", "recipe.cutoff_date: .*like 2024-10-31"),
        ("recipe.selector_last_class=relevant", "Set recipe.selector_url"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        Settings.checked(configure("recipe=paper_search", override).actor_rollout_ref.rollout.agent.flow_args)


def test_from_raw_files_through_a_killed_service_to_a_finished_run(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.05)
    stop_services()
    shape = BertConfig(vocab_size=300, hidden_size=8, num_attention_heads=1, num_hidden_layers=1, intermediate_size=8)
    AutoModelForSequenceClassification.from_config(shape).save_pretrained("selector")
    tiny.byte_tokenizer().save_pretrained("selector")
    victims = {"run/checkpoints/step_1": "paper", "run/checkpoints/step_2": "selector"}

    class Searching(PaperSearchAgentFlow):
        """The tiny model never writes a call, so each of its replies is taken as a search."""

        async def generate(self, prompt, *args):
            for checkpoint in filter(os.path.exists, list(victims)):
                os.kill(running_services()[victims.pop(checkpoint)], signal.SIGKILL)
            step = await super().generate(prompt, *args)
            step.text, step.truncated = tool_call("search", query=prompt[-1]["content"].partition("\n")[0]), False
            return step

    assert cli.main(["dataset", "pull", "paper_search", "--source", str(write_raw(tmp_path / "raw"))]) == 0
    small = [f"model.path={tiny_model}", "data={train_batch_size:2,max_response_length:2,max_prompt_length:2000}"]
    small += ["trainer={total_training_steps:3,default_local_dir:run,save_freq:1,val_before_train:false}"]
    small += [f"agent={{default_agent_flow:{registered(FLOWS, Searching)},max_steps:1}}", "rollout.n=2"]
    command = [
        "train",
        "recipe=paper_search",
        *expand(small),
        "recipe.selector_model=selector",
        "data.val_max_samples=2",
    ]
    for name in list(victims.values()):
        assert cli.main(command) == 1 and f"The {name} service was killed by signal 9" in capsys.readouterr().err
    assert cli.main(command) == 0 and not running_services()
    metrics = read_metrics(tmp_path / "run")[1:]
    assert [(line["step"], line["rollout/errors"], line["reward/mean"] > 0) for line in metrics] == [
        (step, 0, True) for step in (1, 2, 3)
    ]


def test_inference_resumes_and_a_missing_result_counts_as_zero(data_dir, selector, tmp_path, capsys):
    queries, output = write_jsonl(tmp_path / "queries.jsonl", QUERIES[:4]), tmp_path / "out"
    refused = ["pulsars?"]

    def answer(request):
        prompt = request["messages"][-1]["content"]
        return 400 if any(topic in prompt for topic in refused) else expert(prompt)

    def report():
        assert evaluation.main([str(output)]) == 0
        return json.loads((output / "evaluation.json").read_text())

    with chat_endpoint(answer) as endpoint:
        command = ["--queries", str(queries), "--output", str(output), "--base-url", endpoint.url, "--model", "m"]
        command += [f"recipe.data_dir={data_dir}", f"recipe.selector_url={selector.url}"]
        assert run.main(command) == 1 and "1 queries failed" in capsys.readouterr().err
        assert report()["missing"] == 1 and report()["figures"]["0.0"]["all"]["recall"] == 0.75
        refused.clear()
        endpoint.requests.clear()
        assert run.main(command) == 0 and len(endpoint.requests) == 3
    assert run.main([*command, "recipe.search_top_k=3"]) == 1 and "search_top_k=10" in capsys.readouterr().err
    write_jsonl(queries, QUERIES[1:5])
    assert run.main(command) == 1 and "other queries" in capsys.readouterr().err
    sample = json.loads((output / "sample_0.json").read_text())
    assert sample["ordered_ids"] == ["2001.00010", "2101.00010", "1901.00010"]
    assert sample["sorted_ids"] == ["2001.00010", "1901.00010", "2101.00010"]
    assert report()["figures"]["0.4"]["25"] == pytest.approx({"precision": 1, "recall": 2 / 3, "f1": 0.8})


def test_inference_with_a_local_model(tiny_model, data_dir, tmp_path):
    queries = write_jsonl(tmp_path / "queries.jsonl", QUERIES[:2])
    command = ["--queries", str(queries), "--output", str(tmp_path / "out"), "--model", str(tiny_model), "profile=cpu"]
    assert run.main([*command, *settings(data_dir, "recipe.reward=labels", "data.max_response_length=2")]) == 0
    assert json.loads((tmp_path / "out/evaluation.json").read_text())["missing"] == 0


def test_evaluation_matches_a_worked_example(tmp_path, capsys):
    ids = [f"2001.{number:05}" for number in range(60)]
    answers = [[ids[0], ids[30], ids[55], "solv-int/9901001"], [ids[0]], []]
    queries = [{"text": "q", "answers": each, "cutoff": None, "qid": ""} for each in answers]
    details = {
        each: {"title": "", "score": 1 - n / 64, "found_by": "", "expanded": False} for n, each in enumerate(ids)
    }
    (tmp_path / "inference.json").write_text(json.dumps({"settings": {}, "queries": queries}))
    (tmp_path / "sample_0.json").write_text(json.dumps({"ordered_ids": ids, "sorted_ids": ids, "details": details}))
    report = evaluation.evaluate(tmp_path)
    assert (report["queries"], report["missing"], report["without_answers"], len(report["figures"])) == (2, 1, 1, 10)
    for threshold, k, returned, hits in [
        ("0.0", "25", 25, 1),
        ("0.0", "50", 50, 2),
        ("0.0", "all", 60, 3),
        ("0.5", "100", 33, 2),
    ]:
        precision, recall = hits / returned, hits / 4
        alone = {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall)}
        assert report["figures"][threshold][k] == pytest.approx({name: value / 2 for name, value in alone.items()})
    (tmp_path / "sample_1.json").write_text('{"format": 2')
    assert evaluation.main([str(tmp_path)]) == 1 and "sample_1.json is damaged" in capsys.readouterr().err
