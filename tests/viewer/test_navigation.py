"""Finding one's way in the viewer, and reading the end of an episode."""

import re
import shutil

import pytest

from agent_r1 import Episode, compare, train
from agent_r1.runs.folder import RunFolder
from tests.helpers import vision
from tests.helpers.support import configure, make_task, write_jsonl
from tests.helpers.viewer import one_step, rewards, write_run

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")


ACCURACY = "val-core/default/acc/mean@1"
CRASHES_ONCE = """
import itertools
from agent_r1 import AgentEnv, Observation

episodes = itertools.count()

class Env(AgentEnv):
    def reset(self, **row):
        return Observation(text="go")

    def step(self, action):
        if next(episodes) == 1:
            raise KeyError("crash")
        return Observation(text="You fell into a pit."), 0.0, True, {}
"""
LEAST_CONTRAST = """() => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) (paint.fillStyle = colour), paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const ratio = (node) => {
    const both = [luminance(behind(node)), luminance([...behind(node), getComputedStyle(node).color])];
    return [Math.max(...both) / Math.min(...both), node.outerHTML];
  };
  const shown = [...document.querySelectorAll("body :not(svg *, :disabled)")].filter((n) => n.checkVisibility());
  return shown.filter(hasText).map(ratio).sort((a, b) => a[0] - b[0])[0];
}"""


def write_validated(path, chat, solved):
    sides = [[one_step(chat, f"t{n}:0", "r", int(n < count)) for n in range(8)] for count in (0, solved)]
    for episode in (*sides[0], *sides[1]):
        episode.task = make_task(episode.task.id, name=episode.task.id)
    lines = [{"step": 0, ACCURACY: 0}, rewards(0.5)[0] | {ACCURACY: solved / 8, "rollout/no_signal_groups": 1}]
    write_run(path, chat, lines, val_0=sides[0], val_1=sides[1], train_1=sides[1])
    failed = Episode(id="t0:1", task=make_task(name="t0"), error=f"KeyError: in {path.name}", traceback="")
    RunFolder(path).record_failures(1, [failed], validating=False)


def test_ticks_decide_the_failures_and_a_link_forgets_an_earlier_comparison(visit, runs, chat):
    write_validated(runs / "one", chat, 6)
    write_validated(runs / "two", chat, 2)
    page = visit()
    page.get_by_title("Tick no run").click()
    expect(page.locator(".standings input:checked")).to_have_count(0)
    page.locator(".standings tr", has_text="two").get_by_title("Tick only this run").click()
    page.get_by_role("button", name="Failures").click()
    expect(page.locator(".cause")).to_contain_text(["KeyError: in two"])
    page = visit("view=compare&run=one&before=two@1&after=two@0")
    page.get_by_role("button", name="Curves").click()
    page.get_by_role("link", name="0% → 75%").click()
    expect(page.locator(".verdicts")).to_contain_text("6 of 8 tasks (95% interval 40.9% to 92.9%); 6 gained and 0 lost")
    expect(page.locator(".verdicts")).to_contain_text(str(compare(runs / "one").rows[1].difference))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_can_be_read_and_headers_stay_in_sight(visit, runs, chat, scheme):
    write_validated(runs / "one", chat, 6)
    for view, drawn in {"curves": ".finding", "episodes": ".card", "compare": ".card", "failures": ".cause"}.items():
        page = visit(f"view={view}")
        page.emulate_media(color_scheme=scheme)
        expect(page.locator(f"{drawn}:visible").first).to_be_visible()
        ratio, element = page.evaluate(LEAST_CONTRAST)
        assert ratio >= 4.5, element
    (runs / "one/config.yaml").write_text("".join(f"key{n}: 1\n" for n in range(80)))
    page = visit("view=settings")
    page.get_by_text("key79", exact=True).scroll_into_view_if_needed()
    page.get_by_text("key9", exact=True).scroll_into_view_if_needed()
    expect(page.locator("thead th:visible").last).to_be_in_viewport()


def test_a_group_with_a_crash_has_its_whole_size_and_shows_how_the_others_ended(visit, runs, tiny_model, tmp_path):
    (tmp_path / "env.py").write_text(CRASHES_ONCE)
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "a"}])
    settings = [f"model.path={tiny_model}", f"data.train_files={tasks}", f"data.val_files={tasks}", "rollout.n=4"]
    settings += [
        "agent={default_agent_flow:agent_env_loop,isolation:thread}",
        "data={max_response_length:2,train_batch_size:1}",
    ]
    settings += ["trainer={total_training_steps:1,val_before_train:false,test_freq:-1,max_failed_share:0.5}"]
    train(
        configure(*settings, f"agent.flow_args.env_type={tmp_path}/env.py:Env", f"trainer.default_local_dir={runs}/a")
    )
    page = visit("view=episodes")
    expect(page.locator(".heading p").first).to_contain_text("· 4 rollouts")
    expect(page.locator(".card")).to_have_count(4)
    expect(page.locator(".final .text")).to_have_text(["You fell into a pit."] * 3)


def test_a_validation_loss_promises_no_episodes_and_every_token_of_a_character_is_reached(visit, runs, chat):
    lines = [{"step": step, "val-aux/loss": 2.0 - step} for step in (0, 1)]
    write_run(runs / "run", chat, lines, train_1=[one_step(chat, "t:0", "🇩🇪", 0)])
    page = visit()
    page.get_by_role("img", name="Loss").press("ArrowLeft")
    expect(page.locator("#tooltip")).to_contain_text("Iteration")
    expect(page.locator("#tooltip")).not_to_contain_text("Click")
    page = visit("view=episodes")
    page.locator(".card .token").hover()
    expect(page.locator("#tooltip dt")).to_have_text([re.compile(f"id {each}$") for each in chat.encode("🇩🇪")])


def test_the_list_stays_where_it_was_scrolled_to_while_a_run_goes_on(visit, runs, chat):
    write_run(runs / "run", chat, rewards(0.1), train_1=[one_step(chat, f"t{n}:0", "r", 0) for n in range(60)])
    page = visit("view=episodes&iteration=all")
    expect(page.locator(".row")).to_have_count(60)
    page.locator(".rows").evaluate("rows => (rows.scrollTop = 900)")
    write_run(runs / "run", chat, rewards(0.2, first=2), train_2=[one_step(chat, "u:0", "r", 0)])
    expect(page.locator(".row")).to_have_count(61)
    assert page.locator(".rows").evaluate("rows => rows.scrollTop") == pytest.approx(900, abs=100)


def test_an_image_stands_in_its_place_in_the_prompt(visit, runs, tmp_path):
    settings = vision.gallery_run(vision.save_model(tmp_path / "model"), tmp_path)
    train(configure(*settings, f"trainer.default_local_dir={runs}/a", "trainer.total_training_steps=1"))
    page = visit("view=episodes")
    shown = page.locator(".opening img.seen")
    expect(shown).to_have_count(2)
    for image, width in zip(shown.all(), (32, 24), strict=True):
        expect(image).to_have_js_property("naturalWidth", width)
