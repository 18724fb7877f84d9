"""Tasks that a model writes from documents."""

import json

import pyarrow.parquet as pq
import pytest
from flask import Flask, request

from agent_r1 import AgentR1Error
from agent_r1.data.documents import read_passages
from agent_r1.data.duplicates import DuplicateFilter
from agent_r1.data.tasks import load_training_tasks
from tests.helpers.loopback import serve
from tests.helpers.support import configure, write_jsonl

SECRET = "sk-not-for-the-disk"
QUESTIONS = ["Which river runs through Vienna?", "How tall is the Eiffel Tower?", "Who wrote Faust?", "Où est Lyon ?"]


def task(question):
    return json.dumps({"question": question, "answer": 42})


class Endpoint:
    """Gives its `replies` in turn, and then refuses the key."""

    def __init__(self, folder):
        self.folder, self.replies, self.prompts = folder, [], []
        self.app = Flask(__name__)
        self.app.post("/v1/chat/completions")(self.complete)

    def complete(self):
        if not self.replies or request.headers["Authorization"] != f"Bearer {SECRET}":
            return {"error": {"message": f"Wrong key {SECRET}"}}, 401
        self.prompts.append(request.json["messages"][0]["content"])
        return {"choices": [{"message": {"role": "assistant", "content": self.replies.pop(0)}}]}

    def read(self, count, *more):
        settings = [f"document_path={self.folder}", "llm_model=writer", f"base_url='{self.url}/v1'", "num_workers=1"]
        keys = [f"task_reader.data_generation.{each}" for each in (*settings, f"task_num={count}", *more)]
        tasks = load_training_tasks(configure("task_reader.type=data_generation", *keys), print)
        assert {each.ground_truth for each in tasks} == {"42"}
        return [each.messages[0]["content"] for each in tasks]


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    endpoint = Endpoint(tmp_path / "documents")
    endpoint.folder.mkdir()
    (endpoint.folder / "a.md").write_text("The Danube runs through Vienna.")
    with serve(endpoint.app) as endpoint.url:
        yield endpoint


def test_repeats_and_prose_are_passed_over_and_the_tasks_are_stored(endpoint, tmp_path):
    examples = write_jsonl(tmp_path / "examples.jsonl", [{"main_query": "What is the capital of Peru?"}])
    endpoint.replies = [task(QUESTIONS[0]), task("which river runs through vienna"), "Sorry, no.", None]
    endpoint.replies += [task("What is the capital of Peru?"), f"{task('Draft')}\n```json\n{task(QUESTIONS[1])}\n```"]
    assert endpoint.read(2, f"query_file={examples}") == QUESTIONS[:2] and not endpoint.replies
    assert all(text in endpoint.prompts[-1] for text in ("The Danube", "capital of Peru", QUESTIONS[0]))
    assert endpoint.read(2, f"query_file={examples}") == QUESTIONS[:2]
    (stored,) = tmp_path.rglob("*.parquet")
    assert pq.read_schema(stored).metadata[b"agent_r1_format"] == b"1" and SECRET not in str(pq.read_table(stored))


def test_a_failure_hides_the_key_and_keeps_what_was_written(endpoint):
    endpoint.replies = [task(QUESTIONS[0])]
    with pytest.raises(AgentR1Error, match=r"Wrong key \*\*\*.*\$OPENAI_API_KEY"):
        endpoint.read(2)
    endpoint.replies = [task(QUESTIONS[0]), task(QUESTIONS[1])]
    assert endpoint.read(2) == QUESTIONS[:2]


def test_other_documents_give_other_tasks_and_requests_run_side_by_side(endpoint):
    endpoint.replies = [task(QUESTIONS[0])]
    assert endpoint.read(1) == QUESTIONS[:1]
    (endpoint.folder / "b.txt").write_text("Goethe wrote Faust.")
    endpoint.replies = [*map(task, QUESTIONS[1:])]
    assert sorted(endpoint.read(3, "num_workers=4")) == sorted(QUESTIONS[1:])
    assert {prompt.rpartition("\n")[2][:6] for prompt in endpoint.prompts[1:]} == {"The Da", "Goethe"}


def test_a_model_that_only_repeats_itself_is_given_up_on(endpoint):
    endpoint.replies = [task(QUESTIONS[0])] * 40
    with pytest.raises(AgentR1Error, match="wrote 1 of 5 tasks, and then 30 near-duplicates"):
        endpoint.read(5)


@pytest.mark.parametrize(
    ("first", "second", "distinct"),
    [
        ("Which river runs through the city of Vienna?", "Which river runs through the old city of Vienna?", False),
        ("Which river runs through Vienna?", "Which river runs through Paris?", True),
        ("What is 2 + 3?", "What is 2 * 3?", True),
        ("哪条河流经维也纳的市中心？", "哪条河流经维也纳的市中心呢?", False),
        ("?", "!", False),
    ],
)
def test_near_duplicates_are_told_from_similar_questions(first, second, distinct):
    unseen = DuplicateFilter(0.8)
    assert (unseen.admit(first), unseen.admit(second)) == (True, distinct)


def test_passages_keep_every_word_and_bad_documents_are_named(tmp_path):
    text = "\ufeffTitle\r\n\r\n" + "word " * 100 + "\r\nend"
    (tmp_path / "a.TXT").write_bytes(text.encode())
    passages = read_passages([str(tmp_path)], 100)
    assert " ".join(passages).split() == text[1:].split() and max(map(len, passages)) <= 100
    bad = {"b.pdf": (b"%PDF", "Convert it"), "b.md": (b" \n", "no text"), "c.md": (b"\xff\xfe", "Save it as UTF-8")}
    for name, (content, message) in bad.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(AgentR1Error, match=f"{name}.*{message}"):
            read_passages([str(tmp_path / name)], 100)
