"""What the page says about runs that end, arrive, differ, fail or write in other scripts."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from agent_r1 import AgentR1Error, Episode, Task, train
from agent_r1.runs.folder import RunFolder
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers.support import configure, expand, make_task, play, tool_call
from tests.helpers.viewer import make_episode, make_step, one_step, rewards, write_run

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")


def row_of(page, name):
    return page.locator(".standings tr", has=page.get_by_label(name, exact=True))


KILLED = """
import os, pathlib, sys
from agent_r1.config.schema import Config
from agent_r1.runs.status import RunFolder, reporting_status
with reporting_status(RunFolder(pathlib.Path(sys.argv[1])), Config(), 200):
    print(flush=True)
    input()
"""


def test_each_run_shows_its_state_cause_and_progress_as_it_comes_and_goes(visit, runs, tiny_run):
    page = visit()
    expect(page.locator(".empty")).to_contain_text("No runs yet")
    write_run(runs / "killed", metrics=rewards(*[0.5] * 79))
    with subprocess.Popen([sys.executable, "-c", KILLED, runs / "killed"], stdin=-1, stdout=-1) as process:
        expect(row_of(page, "killed")).to_contain_text("running79 of 200")
        expect(page.locator("#status.live")).to_contain_text("1 run running")
        process.kill()
    expect(row_of(page, "killed")).to_contain_text("stopped79 of 200")
    expect(page.locator(".ending")).to_contain_text("it was killed")

    def interrupt(metrics):
        raise KeyboardInterrupt

    train(configure(*tiny_run, f"trainer.default_local_dir={runs / 'done'}"))
    with suppress(KeyboardInterrupt):
        train(configure(*tiny_run, f"trainer.default_local_dir={runs / 'paused'}"), on_iteration=interrupt)
    broken = f"custom_reward_function={{path:{__name__},name:cannot_read}}"
    with pytest.raises(AgentR1Error):
        train(configure(*tiny_run, f"trainer.default_local_dir={runs / 'aborted'}", broken))
    for name, text in {"done": "finished2 of 2", "paused": "stopped1 of 2", "aborted": "failed0 of 2"}.items():
        expect(row_of(page, name)).to_contain_text(text)
    expect(page.locator("#status")).to_contain_text("Nothing is running")
    visit("runs=aborted")
    expect(page.locator(".ending")).to_contain_text(["4 of 4 episodes failed"])
    expect(page.locator(".empty")).to_contain_text("ended before its first iteration")
    row_of(page, "aborted").get_by_role("link", name="4 episodes").click()
    page.locator(".examples a").first.click()
    reply = json.loads((runs / "aborted/errors.jsonl").read_text().splitlines()[0])["reply"]
    expect(page.locator(".card .traceback")).to_contain_text("cannot_read")
    assert page.locator(".card .broken .reply").text_content() == reply


def cannot_read(data_source, solution_str, ground_truth, extra_info):
    raise ValueError("unreadable")


def test_a_bookmark_keeps_its_runs_and_settings_show_only_those(visit, runs):
    for name, settings in {"a": "lr: 1\nextra: 2\nsame: 3", "b": "lr: 1\nsame: 3", "c": "{damaged: ["}.items():
        (write_run(runs / name, metrics=rewards(1)) / "config.yaml").write_text(settings)
    page = visit("view=settings")
    expect(page.locator(".problems")).to_contain_text(str(runs / "c/config.yaml"))
    expect(page.locator("tr.differs")).to_have_text(["extra2not set"])
    bookmark = page.url
    page.goto("about:blank")
    (write_run(runs / "later", metrics=rewards(1)) / "config.yaml").write_text("lr: 2")
    shutil.rmtree(runs / "c")
    page.goto(bookmark)
    expect(page.locator("thead th")).to_have_text(["Setting", "a", "b"])
    page.keyboard.press("1")
    expect(page.get_by_label("later")).not_to_be_checked()
    expect(page.locator(".finding")).to_contain_text("no run named c")
    visit("view=episodes&run=c")
    expect(page.locator("#problem")).to_contain_text("no run named c")
    page.locator("[name=run]").select_option("a")


def click_on(page, path, share):
    """At that share of the path's length."""
    point = path.evaluate(
        "(path, at) => { const {x, y} = path.getPointAtLength(at * path.getTotalLength()); return [x, y] }", share
    )
    box = path.evaluate("path => path.ownerSVGElement.getBoundingClientRect().toJSON()")
    page.mouse.click(box["x"] + point[0], box["y"] + point[1])
    expect(page.locator("[name=iteration]")).to_be_visible()


def test_a_click_opens_the_line_and_the_iteration_that_were_hit(visit, runs):
    write_run(runs / "noisy", metrics=rewards(*(step % 2 for step in range(100))))
    write_run(runs / "steady", metrics=rewards(*[0.3] * 100))
    for share in (0.2, 0.35, 0.5, 0.65, 0.8):
        page = visit("smoothing=0.9")
        click_on(page, page.locator(".series path:not(.raw)").first, share)
        expect(page.locator("[name=run]")).to_have_value("noisy")
    write_run(runs / "long", metrics=rewards(*(float(step != 1501) for step in range(1, 3001))))
    page = visit("runs=long")
    expect(page.locator(".series")).to_have_count(1)
    click_on(page, page.locator("path.raw"), 0.5)
    expect(page.locator("[name=iteration]")).to_have_value("1501")


def test_a_live_update_keeps_the_focus_and_the_tooltip(visit, runs):
    write_run(runs / "live", metrics=rewards(0.25, 0.5))
    page = visit()
    page.get_by_label("live").focus()
    write_run(runs / "live", metrics=rewards(0.75, first=3))
    expect(row_of(page, "live")).to_contain_text("0.75")
    expect(page.get_by_label("live")).to_be_focused()
    (chart := page.get_by_role("img", name="Reward")).press("ArrowLeft")
    write_run(runs / "live", metrics=rewards(1, first=4))
    expect(chart.locator(".series circle")).to_have_count(4)
    expect(chart).to_be_focused()
    expect(page.locator("#tooltip")).to_be_visible()
    expect(page.locator("#tooltip")).to_contain_text("Iteration 3live0.75")


def look_up(page: int) -> str:
    """Read a page."""
    return "\n".join(f"page {page}, line {line}" for line in range(1, 40))


@pytest.mark.parametrize("release", ["this", "first"])
def test_a_tool_episode_reads_as_a_conversation(visit, runs, chat, release):
    replies = [f"<think>Two pages.</think>{tool_call('look_up', page=1)}{tool_call('look_up', page=2)}"]
    tools = f"flow_args:{{env_type:tool,tools:['{__name__}:look_up']}}"
    settings = f"agent={{default_agent_flow:agent_env_loop,max_steps:2,{tools}}}"
    # Playwright keeps an event loop running in this thread.
    with ThreadPoolExecutor() as thread:
        script = [*replies, tool_call("look_up", page=3)]
        episodes, _ = thread.submit(play, chat, script, [make_task()], settings, "data.max_prompt_length=4000").result()
    path = write_run(runs / "tools", chat, train_1=episodes) / "rollouts/train_000001.parquet"
    if release == "first":
        pq.write_table(pq.read_table(path).drop_columns(["results", "reasoning", "calls", "task_key"]), path)
    page = visit("view=episodes")
    expected = [part for n in (1, 2, 3) for part in (f'look_up{{"page": {n}}}', f"Resultpage {n}, line 1")]
    expect(page.locator(".card :is(.call, .result)")).to_contain_text(expected[: 6 if release == "this" else 5])
    expect(page.locator(".reasoning")).to_have_text("<think>Two pages.</think>")
    expect(page.locator(".card .prompt .text")).to_have_text([""])
    tops = "all => all.map(each => [each.scrollTop, each.scrollHeight > each.clientHeight])"
    assert all(state == [0, True] for state in page.locator(".result .text").evaluate_all(tops))


def asked(name, question, *outcomes):
    task = Task(name, [{"role": "user", "content": question}], metadata={"question": question})
    episodes = [
        make_episode(f"{name}:{n}", agent=[make_step(None, question, "x", reward=hit)])
        for n, hit in enumerate(outcomes)
    ]
    return [replace(episode, task=task) for episode in episodes]


@pytest.mark.parametrize("release", ["this", "first"])
def test_before_and_after_pairs_the_same_question_and_marks_every_attempt(visit, runs, release):
    write_run(runs / "a", val_0=[*asked("val:1", "p?", 0, 1, 0), *asked("val:2", "q?", 1), *asked("val:3", "r?", 1)])
    write_run(runs / "b", val_0=[*asked("val:1", "p?", 1, 1), *asked("val:2", "z?", 0), *asked("val:4", "r?", 1)])
    failed = replace(asked("val:1", "p?", 0)[0], id="val:1:2", error="KeyError: 1", traceback="", trajectories=[])
    RunFolder(runs / "b").record_failures(0, [failed], validating=True)
    for path in runs.rglob("*.parquet") if release == "first" else ():
        pq.write_table(pq.read_table(path).drop_columns("task_key"), path)
    page = visit("view=compare")
    expect(page.locator(".empty")).to_contain_text("Nothing to compare yet")
    page.locator("[name=after]").select_option(label="Iteration 0 of b")
    expect(page.locator(".row .task")).to_have_text(["val:1", "val:3"] if release == "this" else ["val:1"])
    expect(page.locator(".row").first.locator(".marks")).to_have_text(["✕✓✕", "✓✓!"])
    expect(page.locator(".heading p").first).to_have_text("Accuracy 33.3% → 66.7%")


def test_signal_is_told_by_advantages_and_failures_stand_among_the_episodes(visit, runs, chat):
    def group(task, *advantages):
        steps = (make_step(chat, "q", task, advantage=each) for each in advantages)
        return [make_episode(f"{task}:{n}", agent=[step]) for n, step in enumerate(steps)]

    folder = write_run(runs / "run", chat, train_1=[*group("gigpo", -1.8, 1.0), *group("flat", 0, 0)], train_2=[])
    errors = [f"APIError: 503 from the judge (request req_{n}f3a9c)" for n in range(5)] + [
        "APIError: 404 from the judge"
    ]
    failed = [Episode(id=f"flat:{n}", task=make_task(name="flat"), error=each) for n, each in enumerate(errors, 2)]
    RunFolder(folder).record_failures(1, failed, validating=False)
    (folder / "rollouts/train_000002.parquet").write_text("damaged")
    page = visit("view=episodes&iteration=1")
    expect(page.locator(".row")).to_have_count(10)
    expect(page.locator(".heading h2")).to_have_text("gigpoequal rewards")
    page.locator("[name=signal]").select_option("without")
    expect(page.locator(".row .preview")).to_have_text(["flat", "flat"])
    expect(page.locator(".heading h2")).to_contain_text("no signal")
    expect(page.locator(".card")).to_have_count(8)
    page.locator("[name=iteration]").select_option("2")
    expect(page.locator("#problem")).to_contain_text("train_000002.parquet")
    expect(page.locator(".card").first).to_be_hidden()
    expect(page.locator(".row").first).to_be_hidden()
    page.get_by_role("button", name="Failures").click()
    expect(page.locator(".cause .tag")).to_have_text(["1×", "5×"])
    page.get_by_role("link", name="flat:7").click()
    expect(page.locator("[aria-selected] .preview")).to_have_text("APIError: 404 from the judge")


def test_emoji_and_right_to_left_scripts_look_as_in_plain_text(visit, runs, chat):
    texts = ["🇩🇪👍🏽👨‍👩‍👧", "שָׁלוֹם עולם", "مرحبا بالعالم", "line\n" * 200]
    write_run(runs / "run", chat, train_1=[one_step(chat, f"t{n}:0", text, 0) for n, text in enumerate(texts)])
    page = visit("view=episodes")
    expect(page.locator(".card .token")).to_have_text(["🇩🇪", "👍🏽", "👨‍👩‍👧"])
    extent = """reply => {
        const plain = Object.assign(reply.cloneNode(), {textContent: reply.textContent});
        reply.after(plain);
        const edges = [reply, plain].map(each => {
            const range = new Range();
            range.selectNodeContents(each);
            const {left, right} = range.getBoundingClientRect();
            return [left, right];
        });
        plain.remove();
        return [...edges, reply.getBoundingClientRect().right];
    }"""
    for text in texts[1:3]:
        page.keyboard.press("j")
        expect(page.locator(".card .reply")).to_have_text(text)
        tokens, plain, margin = page.locator(".card .reply").evaluate(extent)
        assert tokens == pytest.approx(plain, abs=1) and tokens[1] == pytest.approx(margin, abs=1)
    page.keyboard.press("j")
    expect(page.locator(".card .reply")).to_contain_text("line")
    press = "reply.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowRight'}))"
    page.locator(".card .reply").evaluate(f"reply => {{ for (let n = 0; n < 400; n++) {press} }}")
    expect(page.locator(".token.pointed")).to_be_in_viewport()


def test_many_runs_leave_curves_colours_and_step_counts_in_sight(visit, runs, chat):
    lines = [line | {"rollout/no_signal_groups": 1.0} for line in rewards(0.1, 0.2)]
    long = make_episode(f"{'a_long_file_name' * 4}.jsonl:12:0", "max_steps", agent=[make_step(chat, "q", "x")] * 12)
    for number in range(14):
        write_run(runs / f"run-{number:02}", chat, lines, train_1=[long])
    page = visit()
    expect(page.get_by_role("img", name="Reward")).to_be_in_viewport(ratio=0.9)
    strokes = (
        page.locator("figure")
        .first.locator(".series path")
        .evaluate_all("all => all.map(each => getComputedStyle(each).stroke)")
    )
    assert len(set(strokes)) == 14
    expect(page.locator(".finding").first).to_be_in_viewport(ratio=1)
    page.get_by_text("in 13 more runs").click()
    expect(page.locator(".finding:visible")).to_have_count(14)
    page.keyboard.press("2")
    expect(page.locator(".row .steps")).to_have_text("12 steps")
    expect(page.locator(".row .steps")).to_be_in_viewport(ratio=0.99)


def test_a_sweep_has_a_band_over_its_seeds_and_a_warm_start_its_loss(visit, runs, tiny_run):
    few = "trainer={test_freq:-1,val_before_train:false}"
    swept = "actor.optim.lr=1e-3,1e-2", "trainer.seed=0,1", f"trainer.default_local_dir={runs / 'sweep'}"
    assert main(["-m", *expand([*tiny_run, few, *swept])]) == 0
    page = visit()
    expect(page.get_by_role("img", name="Reward").locator(".series")).to_have_count(4)
    expect(page.get_by_role("img", name="Reward").locator(".band")).to_have_count(2)
    imitation = (
        "algorithm=sft",
        "rollout.n=1",
        "data.max_response_length=40",
        "custom_reward_function={path:recipes.countdown.reward_fn,name:compute_score}",
    )
    train(configure(*tiny_run, few, *imitation, f"trainer.default_local_dir={runs / 'warm'}"))
    visit("runs=warm")
    expect(page.get_by_role("img", name="Loss").locator(".series circle")).to_have_count(2)
    visit("view=episodes&run=warm")
    expect(page.locator(".card .trained").first).to_be_visible()
    expect(page.locator(".heading h2")).not_to_contain_text(re.compile("signal"))
