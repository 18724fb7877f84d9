"""A small world of papers, and loopback servers in place of other people's services."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

from agent_r1.data.task_split import load_validation_tasks
from recipes.paper_search.data_preprocess import process_paper_search
from tests.helpers.loopback import serving
from tests.helpers.support import configure, tool_call, write_jsonl

TOPICS = [
    *("volcanoes", "glaciers", "pulsars", "enzymes", "violins", "tariffs", "spiders", "magnets", "bridges", "vaccines"),
    *("compilers", "deserts", "whales", "lasers", "auctions", "comets", "forests", "batteries", "dialects", "tides"),
]


def paper_id(month, topic):
    return f"{month}.{TOPICS.index(topic) + 1:04}0"


def papers_on(topic):
    """Search finds the first. It cites the second, and is cited by the third and by one that is too late."""
    survey = paper_id("2001", topic)
    nickname = f"x{topic[::-1]}"
    return [
        (survey, f"A survey of {topic}", f"We review research on {topic}.", [paper_id("1901", topic)]),
        (paper_id("1901", topic), f"Origins of {nickname}", "The first study.", []),
        (paper_id("2101", topic), f"Beyond {nickname}", "A later study.", [survey]),
        (paper_id("2401", topic), f"The future of {topic}", f"Late news of {topic}.", [survey]),
    ]


COLUMNS = ("arxiv_id", "title", "abstract", "references")
PAPERS = [dict(zip(COLUMNS, paper, strict=True)) for topic in TOPICS for paper in papers_on(topic)]
QUERIES = [
    {
        "question": f"Which papers review research on {topic}?",
        "answer_arxiv_id": [paper_id("2001", topic) + "v2", paper_id("1901", topic), paper_id("2101", topic)],
        "source_meta": {"published_time": "20230615"},
        "qid": topic,
    }
    for topic in TOPICS
]


def write_raw(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", QUERIES[:8]), ("test", QUERIES), ("papers", PAPERS)):
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


def prepare(data_dir, *options):
    process_paper_search.main([*map(str, options), "--local_save_dir", str(data_dir)])
    return data_dir


def settings(data_dir, *more):
    sizes = "data={max_prompt_length:3500,max_response_length:560,val_max_samples:-1}"
    return ["recipe=paper_search", f"recipe.data_dir={data_dir}", "recipe.prompt_style=short", sizes, *more]


def validation_tasks(overrides):
    return load_validation_tasks(configure(*overrides), print)


def expert(prompt):
    """It knows nothing but its prompt: it searches for the topic, expands the survey, and stops."""
    prompt = prompt.rpartition("Request: ")[2]
    topic = re.match(r".* (\w+)\?", prompt)[1]
    if "earlier calls" not in prompt:
        return tool_call("search", query=topic)
    if survey := re.search(rf"not expanded:.*?\[([\d.]+)\][^\n]* A survey of {topic}", prompt, re.DOTALL):
        return tool_call("expand", paper_id=survey[1])
    return "That is all."


def off_topic(prompt):
    return tool_call("search", query="spiders" if "spiders?" not in prompt else "tides")


@contextmanager
def json_server(answer):
    """`answer(request)` gives the JSON, or a tuple of the status, the JSON and perhaps headers."""
    seen = SimpleNamespace(requests=[], answer=answer)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers["content-length"] or 0))
            request = SimpleNamespace(path=unquote(url.path), params=dict(parse_qsl(url.query)), headers=self.headers)
            request.body = json.loads(sent) if sent else None
            seen.requests.append(request)
            result = seen.answer(request)
            status, content, *headers = result if isinstance(result, tuple) else (200, result)
            self.send_response(status)
            for header in dict(*headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with serving(Handler) as server:
        seen.url = server.url
        yield seen


SCORES = {"A survey": 0.9, "Origins": 0.5, "Beyond": 0.3, "The future": 0.8}


def classify(request):
    """As vLLM serves a classifier of one output that rates irrelevance, with the results in reverse order."""

    def score(text):
        topic, title = re.search(r"Query: .* (\w+)\?\nTitle: (.*)", text).groups()
        on_topic = topic in title or topic[::-1] in title
        return next(value for start, value in SCORES.items() if title.startswith(start)) if on_topic else 0.001

    results = [
        {"index": n, "probs": [1 - score(text)]} for n, text in enumerate(request.body["input"] if request.body else [])
    ]
    return {"data": results[::-1]}
