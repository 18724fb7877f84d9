import re
import shutil

import pyarrow.parquet as pq
import pytest

from agent_r1.runs.folder import RunFolder
from tests.helpers.browser import PATIENCE_MS, watched_page
from tests.helpers.support import tool_call
from tests.helpers.viewer import make_episode, make_step, one_step, rewards, write_run

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")

from benchmarks.viewer import chromium, viewing  # noqa: E402

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
NO_SIGNAL = {"rollout/no_signal_groups": 1.0}
HEALTHY = {"reward/acc": 0.5, "actor/entropy": 1, "actor/kl_loss": 0.1, "timing_s/step": 3, "timing_s/gen": 2}
ACCURACY = "val-core/sums/acc/mean@1"
CALL = tool_call("add", a=1) + "<tool_call>oops"


def write_main_run(path, chat):
    masked = {"response_mask": [1, 1, 0], "logprobs": [-0.01, -4.0, 0.0]}
    turns = [
        make_step(chat, "🙂 sum?", CALL, reward=0.25, value=0.125, advantage=-0.75),
        make_step(chat, f"🙂 sum?{CALL} it is 7", "123", reward=0.75, value=0.5, advantage=1.5, **masked),
    ]
    group = [
        make_episode("sum:0", solver=turns, judge=[make_step(chat, "fair?", "yes")]),
        make_episode("sum:1", "max_steps", solver=[make_step(chat, "🙂 sum?", "no idea")]),
    ]
    lines = [{"step": 0, ACCURACY: 0.25}, *(line | HEALTHY | NO_SIGNAL for line in rewards(0.2, 0.4))]
    lines[2] |= {ACCURACY: 0.75, "actor/grad_norm": 7}
    before = [one_step(chat, "a:0", "a right", 1), one_step(chat, "b:0", "b wrong", 0)]
    after = [one_step(chat, "a:0", "a still right", 1), one_step(chat, "b:0", "b right", 1)]
    early = [one_step(chat, f"early{number}:0", f"reply {number}", 0) for number in range(101)]
    return write_run(path, chat, lines, train_1=early, train_2=group, val_0=before, val_2=after)


def write_markup_run(path, chat):
    step = make_step(chat, MARKUP, MARKUP + tool_call(MARKUP, text=MARKUP), anchor=MARKUP)
    episodes = [make_episode(f"{MARKUP}:0", **{MARKUP: [step], "other": [step]})]
    write_run(path, chat, [{"step": 1, MARKUP: 1}], train_1=episodes, val_0=episodes, val_1=episodes)
    RunFolder(path).append("errors.jsonl", [{"step": 1, "episode_id": MARKUP, "error": MARKUP, "traceback": MARKUP}])
    (path / "config.yaml").write_text(f"note: {MARKUP}")
    return path


@pytest.fixture(scope="module")
def folders(tmp_path_factory, chat):
    root = tmp_path_factory.mktemp("runs")
    write_main_run(root / "main", chat)
    write_run(root / "main/evaluations/1", None, [{"step": 2, ACCURACY: 1}], val_2=[one_step(None, "b:0", "far", 1)])
    old = write_run(root / "old", chat, rewards(0.9, 0.8), train_1=[one_step(chat, "t:0", "123", 1)])
    path = old / "rollouts/train_000001.parquet"
    pq.write_table(pq.read_table(path).drop_columns("response_tokens"), path)
    write_markup_run(root / "markup", chat)
    write_run(root / "live")
    return root


@pytest.fixture(scope="module")
def served(folders):
    expect.set_options(timeout=PATIENCE_MS)
    with viewing(*(folders / name for name in ("main", "old", "markup", "live"))) as (url, _), chromium() as browser:
        yield url, browser


@pytest.fixture
def visit(served):
    with watched_page(*served) as go:
        yield go


def test_curves_are_overlaid_with_findings_and_lead_to_episodes(visit):
    page = visit()
    titles = ["Reward", "Training accuracy", "Validation accuracy", "Entropy", "KL from", "Time per iteration"]
    expect(page.locator("figcaption strong")).to_contain_text(titles)
    expect(page.get_by_role("link", name="25% → 75%")).to_be_visible()
    expect(page.locator(".finding")).to_have_text(re.compile(r"100% of the groups carry no signal.*rollout\.n"))
    reward = page.get_by_role("img", name="Reward", exact=True)
    expect(reward.locator(".series")).to_have_count(2)
    reward.press("ArrowLeft")
    expect(page.locator("#tooltip dl")).to_have_text("main0.4old0.8")
    page.get_by_label("old", exact=True).uncheck()
    expect(reward.locator(".series")).to_have_count(1)
    page.get_by_label("Find a metric").fill("grad")
    expect(page.locator("figcaption")).to_have_text(["actor/grad_norm"])
    page.reload()
    expect(page.get_by_label("old", exact=True)).not_to_be_checked()
    expect(page.locator(".series")).to_have_count(1)
    page.get_by_role("img", name="actor/grad_norm").click()
    expect(page.locator(".heading p")).to_contain_text("Iteration 2")


def test_a_group_shows_each_steps_prompt_reply_calls_and_numbers(visit):
    page = visit("view=episodes")
    cards = page.locator(".card")
    expect(cards).to_have_count(2)
    left, right = (card.bounding_box() for card in cards.all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    expect(page.locator(".opening .text")).to_have_text("🙂 sum?")
    expect(cards.first.locator(".role")).to_contain_text(["solver", "judge"])
    first, second, _ = cards.first.locator(".step").all()
    expect(first.locator(".call")).to_have_text(['add{"a": 1}', re.compile("Malformed.*not valid JSON")])
    expect(first.locator(".figures span")).to_have_text(["reward 0.25", "value 0.125", "advantage -0.75"])
    assert second.locator(".text").text_content() == " it is 7"
    second.get_by_text("Show all").click()
    assert second.locator(".text").text_content() == f"🙂 sum?{CALL} it is 7"


def test_tokens_are_coloured_and_explain_themselves(visit):
    page = visit("view=episodes")
    tokens = page.locator(".reply", has_text="123").locator(".token")
    expect(tokens).to_have_text(["1", "2", "3"])

    def looks():
        return tokens.evaluate_all("all => all.map(each => getComputedStyle(each).background)")

    assert len(set(looks())) == 3
    tokens.nth(1).hover()
    expect(page.locator("#tooltip")).to_contain_text("log-probability-4probability1.83%trainedyes")
    tokens.first.locator("..").press("ArrowRight")
    expect(page.locator("#tooltip")).to_contain_text("not sampledtrainedno (masked)")
    page.keyboard.press("c")
    expect(page.get_by_role("button", name="Trained")).to_have_attribute("aria-pressed", "true")
    likely, unlikely, masked = looks()
    assert likely == unlikely != masked


def test_filters_keys_and_the_back_button(visit):
    page = visit("view=episodes")
    rows, picked = page.locator(".row .preview"), page.locator("[aria-selected] .preview")
    expect(rows).to_have_text(["123", "yes", "no idea"])
    page.locator("[name=role]").select_option("solver")
    expect(rows).to_have_text(["123", "no idea"])
    page.locator("[name=ending]").select_option("max_steps")
    expect(rows).to_have_text(["no idea"])
    page.go_back()
    page.get_by_label("Reward from").fill("1")
    expect(rows).to_have_text(["123"])
    page.get_by_label("Task").fill("nothing")
    expect(page.locator(".empty")).to_contain_text("Nothing matches")
    for key in ("Escape", "2"):
        page.keyboard.press(key)
    expect(rows).to_have_count(3)
    page.locator("[name=order]").press("5")
    page.keyboard.press("Escape")
    for key, expected in [("j", "yes"), ("ArrowDown", "no idea"), ("ArrowUp", "yes"), ("[", "reply 0")]:
        page.keyboard.press(key)
        expect(picked).to_have_text(expected)
    page.get_by_label("Next page").click()
    expect(picked).to_have_text("reply 100")
    page.keyboard.press("k")
    expect(picked).to_have_text("reply 99")
    page.reload()
    expect(page.locator(".card .reply")).to_have_text("reply 99")


def test_a_validation_task_before_and_after_also_against_an_endpoint(visit):
    page = visit("view=compare")
    expect(page.locator(".side .reply")).to_have_text(["b wrong", "b right"])
    page.get_by_role("button", name="Kept 1").click()
    expect(page.locator(".side .reply")).to_have_text(["a right", "a still right"])
    page.get_by_role("button", name="All", exact=True).click()
    page.locator("[name=after]").select_option(label="Iteration 2 of main/evaluations/1")
    expect(page.locator(".side .reply")).to_have_text(["b wrong", "far"])


def test_a_run_without_token_texts_shows_its_reply_and_a_block_per_token(visit):
    page = visit("view=episodes&run=old")
    expect(page.locator(".card .reply").first).to_have_text("123")
    page.locator(".blocks .token").nth(2).hover()
    expect(page.locator("#tooltip")).to_contain_text("3 of 3log-probability-0.5")


def test_markup_in_a_run_stays_text(visit):
    for view, place in [
        ("", "figcaption"),
        ("episodes", ".call"),
        ("compare", ".side"),
        ("failures", "pre"),
        ("settings", "td"),
    ]:
        page = visit(f"run=markup&every=1&view={view}")
        expect(page.locator(place, has_text=MARKUP).first).to_be_visible()
        expect(page.locator("main :is(img, script)")).to_have_count(0)


def test_a_live_run_never_replaces_the_episode_that_is_shown(visit, folders, chat):
    page = visit("view=episodes&run=live")
    expect(page.locator(".empty")).to_contain_text("No training episodes yet")
    write_run(folders / "live", chat, train_1=[one_step(chat, "t:0", "first", 0)])
    expect(page.locator(".card .reply")).to_have_text("first")
    write_run(folders / "live", chat, train_2=[one_step(chat, "t:0", "second", 0)])
    expect(latest := page.get_by_role("button", name="Go to the latest (2)")).to_be_visible()
    expect(page.locator(".card .reply")).to_have_text("first")
    latest.click()
    expect(page.locator(".card .reply")).to_have_text("second")
    RunFolder(folders / "live").rewind(0)
    expect(page.locator(".empty")).to_contain_text("No training episodes yet")


def test_a_run_without_an_accuracy_shows_its_rewards(served, chat, tmp_path):
    before, after = one_step(chat, "a:0", "poor", 1), one_step(chat, "a:0", "better", 3)
    before.is_correct = after.is_correct = None
    lines = [{"step": step, "val-aux/sums/reward/mean@1": reward} for step, reward in ((0, 1), (2, 3))]
    run = write_run(tmp_path / "graded", chat, lines, val_0=[before], val_2=[after])
    with viewing(run) as (url, _), watched_page(url, served[1]) as visit:
        page = visit()
        expect(page.get_by_text("Validation reward")).to_be_visible()
        page.get_by_role("link", name="reward 1 → 3").click()
        expect(page.get_by_text("Reward 1 → 3", exact=True)).to_be_visible()
        expect(page.get_by_label("the episode has a reward, but no verdict")).to_have_count(2)
