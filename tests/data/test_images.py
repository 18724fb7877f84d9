"""The ways in which images come, in task files and from flows, tools and the gateway's clients."""

import base64
import csv
import json
from http.server import BaseHTTPRequestHandler

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image

from agent_r1 import AgentFlowBase, AgentFlowOutput, AgentFlowStep, ToolResponse, rollout
from agent_r1.chat.loading import load_chat_format
from agent_r1.data.identity import task_key
from agent_r1.data.tasks import load_training_tasks, read_tasks
from agent_r1.episodes.demonstrations import shown_episode
from agent_r1.errors import DataError
from agent_r1.images import read_image
from tests.helpers import vision
from tests.helpers.hub import parquet_bytes
from tests.helpers.loopback import serving
from tests.helpers.support import ScriptedSampler, configure, make_task, play, play_flow, tool_call, write_jsonl

PICTURE = vision.picture(0)
PNG = vision.file_of(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
ASKED = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Hm?"}]}
]
ROOMY = "data={max_prompt_length:4000,max_response_length:900}"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return load_chat_format(str(vision.save_model(tmp_path_factory.mktemp("model"))))


def tasks_of(path, *overrides):
    return load_training_tasks(configure(f"data.train_files={path}", *overrides), print)


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Hm?"}]}]


def test_every_layout_gives_the_same_task(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(PNG)
    PICTURE.save(tmp_path / "in/b.bmp")
    rows = [
        {"question": "<image>Hm?", "images": ["in/a.png"]},
        {"question": "Hm?", "image": "in\\b.bmp"},
        {"prompt": [{"role": "user", "content": "<image>Hm?"}], "images": [{"image": f"file://{tmp_path}/in/a.png"}]},
        {"prompt": user({"type": "image"}), "image": URL},
        {"prompt": user({"type": "image", "path": "in/a.png"})},
        {"messages": ASKED},
    ]
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    stored = {"prompt": user({"type": "image"}), "images": [{"bytes": PNG, "path": "gone.png"}]}
    (tmp_path / "a.parquet").write_bytes(parquet_bytes([stored]))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Question", "Images"], ["<image>Hm?", "['in/a.png']"]])
    tasks = [task for path in (*paths, tmp_path / "a.parquet", tmp_path / "a.csv") for task in tasks_of(path)]
    for task in tasks:
        image, text = task.messages[0]["content"]
        assert read_image(image["image_url"]).pixels().tobytes() == PICTURE.tobytes()
        assert text == {"type": "text", "text": "Hm?"} and task.instruction == "<image>Hm?"
    assert len({task_key(task).partition("-")[0] for task in tasks}) == 1


def test_a_task_and_its_fingerprint_follow_the_picture(tmp_path):
    path, found = write_jsonl(tmp_path / "t.jsonl", [{"question": "Hm?", "image": "a.png"}]), set()
    for seed in (0, 1):
        vision.picture(seed).save(tmp_path / "a.png")
        read = read_tasks("train", configure(f"data.train_files={path}"), print)
        found |= {read.digest, task_key(read.tasks[0])}
    assert len(found) == 4


def test_a_column_that_holds_no_picture_is_left_alone(tmp_path):
    rows = [{"question": "Hm?", "image": "python:3.11"}, {"question": "So?", "image": None}]
    assert [task.instruction for task in tasks_of(write_jsonl(tmp_path / "t.jsonl", rows))] == ["Hm?", "So?"]


def test_pictures_look_as_they_do_to_a_person():
    upright = Image.new("RGB", (16, 32), "blue")
    upright.paste("red", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    phone = read_image(vision.file_of(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=95))
    assert np.abs(np.asarray(phone.pixels(), int) - np.asarray(upright))[np.r_[:12, 20:32]].max() < 20
    assert read_image(phone.portable_url) is phone and phone.portable_url.startswith("data:image/png")
    palette = Image.new("P", (2, 2), 0)
    for file, colour in {
        vision.file_of(Image.new("RGBA", (2, 2), (0, 0, 0, 0))): (255, 255, 255),
        vision.file_of(Image.new("LA", (2, 2), (0, 128))): (127, 127, 127),
        vision.file_of(palette, transparency=0): (255, 255, 255),
        vision.file_of(Image.new("L", (2, 2), 90)): (90, 90, 90),
        vision.file_of(Image.fromarray(np.full((2, 2), 90 * 257, np.uint16))): (90, 90, 90),
        vision.file_of(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF"): (255, 0, 0),
    }.items():
        assert read_image(file).pixels().getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "gone.png.*cannot be read"),
        ({"image": "cut.png"}, "cut.png.*damaged"),
        ({"image": "huge.png"}, "64,000,000 pixels"),
        ({"images": ["a.png", "a.png"]}, "1 <image> marks for 2 images"),
        ({"images": []}, "1 <image> marks for 0 images"),
        ({"image": "http://127.0.0.1:9/a.png"}, "data.fetch_images"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "cut.png").write_bytes(PNG[:200])
    if "huge" in json.dumps(row):
        Image.new("1", (8001, 8000)).save(tmp_path / "huge.png")
    rows = [{"question": "So?"}, {"question": "<image>Hm?", **row}]
    with pytest.raises(DataError, match=f"t.jsonl, line 2: .*{message}"):
        tasks_of(write_jsonl(tmp_path / "t.jsonl", rows))


def test_a_url_is_fetched_when_the_user_asks(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(PNG)

    with serving(Handler) as server:
        path = write_jsonl(tmp_path / "t.jsonl", [{"question": "Hm?", "image": f"{server.url}/a"}])
        assert read_image(tasks_of(path, "data.fetch_images=true")[0]["image"]) is read_image(PNG)


def test_a_demonstration_shows_its_images_where_its_marks_are(seeing, tmp_path):
    turns = [("user", "<image>Hm?"), ("assistant", "A"), ("user", "And <image>"), ("assistant", "B")]
    other = read_image(vision.picture(1))
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "images": [URL, other.url]}
    (task,) = tasks_of(write_jsonl(tmp_path / "t.jsonl", [row]), "algorithm=sft")
    first, second = shown_episode(task, seeing, configure().data, None).steps
    assert first.prompt.images == (read_image(PNG),) and second.prompt.images == (read_image(PNG), other)
    assert second.prompt.starts_with(first.prompt.extended(first.response_ids[:-1]))


class Sampler(ScriptedSampler):
    async def sample(self, prompt, params):
        return await super().sample(type(prompt).of(prompt.plain), params)


def camera() -> object:
    """Take a picture."""
    return PICTURE


def scanner() -> object:
    """Scan a page."""
    return ToolResponse("Page <image> of 1", [vision.file_of(vision.picture(1))])


@pytest.mark.parametrize("isolation", ["thread", "auto"])
def test_a_tool_shows_images(seeing, isolation):
    tools = f"agent.flow_args={{env_type:tool,tools:['{__name__}:camera','{__name__}:scanner']}}"
    sampler = Sampler(seeing, [tool_call("camera") + tool_call("scanner"), "<image><image:0>"])
    settings = ["agent.default_agent_flow=agent_env_loop", tools, ROOMY, f"agent.isolation={isolation}"]
    reward = "custom_reward_function={path:tests.helpers.agents,name:length_score}"
    (episode,), prompts = play(seeing, sampler, [make_task("Is <image> a tag?")], *settings, reward)
    assert episode.error is None and episode.steps[0].prompt.images == ()
    assert episode.steps[1].prompt.images == (read_image(PNG), read_image(vision.picture(1)))
    assert "Is <image> a tag?" in prompts[1] and "Page <fake_token_around_image>" in prompts[1]
    assert seeing.vision.placeholder not in episode.steps[0].prompt_ids


def by_chat(config):
    openai.OpenAI(base_url=config.base_url, api_key="x").chat.completions.create(model="m", messages=ASKED)


def by_responses(config):
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Hm?"}]
    client = openai.OpenAI(base_url=config.base_url, api_key="x")
    client.responses.create(model="m", input=[{"role": "user", "content": parts}])


def by_messages(config):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    client = anthropic.Anthropic(base_url=config.base_url, api_key="x")
    client.messages.create(model="m", max_tokens=9, messages=user(image))


@pytest.mark.parametrize("send", [by_chat, by_responses, by_messages])
def test_each_api_of_the_gateway_takes_images(seeing, send, tmp_path):
    (episode,), _ = play_flow(seeing, Sampler(seeing, ["ok"]), rollout(lambda task, config: send(config)))
    assert episode.error is None and episode.steps[0].prompt.images == (read_image(PNG),)
    plain = vision.Plain(seeing.tokenizer.name_or_path)
    assert episode.steps[0].prompt_ids == plain.prompt_ids(user({"type": "image"}), [PICTURE])


def test_the_gateway_reads_no_file_and_fetches_nothing(seeing, chat, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)

    def flow(task, config):
        create = openai.OpenAI(base_url=config.base_url, api_key="x").chat.completions.create
        for url in (
            f"file://{tmp_path}/a.png",
            f"{tmp_path}/a.png",
            "http://127.0.0.1:9/a.png",
            "data:image/png;base64,AA",
        ):
            with pytest.raises(openai.BadRequestError, match="data URL|not fetched|damaged"):
                create(model="m", messages=user({"type": "image_url", "image_url": {"url": url}}))
        create(model="m", messages=ASKED)

    assert play_flow(seeing, Sampler(seeing, ["ok"]), rollout(flow))[0][0].error is None
    assert "takes only text" in play_flow(chat, ["ok"], rollout(flow))[0][0].error


def test_a_flow_that_continues_with_ids_keeps_its_images(seeing):
    class Flow(AgentFlowBase):
        async def run(self, sampling_params, **row):
            first = await self.generate(user({"type": "image", "image": PICTURE}))
            second = await self.generate([*first.prompt_ids, *first.response_ids, 5])
            with pytest.raises(ValueError, match="do not say of which images"):
                await self.generate(first.prompt_ids[1:])
            return AgentFlowOutput([AgentFlowStep(first.prompt_ids, first.response_ids), second])

    (episode,), _ = play_flow(seeing, Sampler(seeing, ["a", "b"]), Flow)
    assert episode.error is None and [step.prompt.images for step in episode.steps] == [(read_image(PNG),)] * 2
