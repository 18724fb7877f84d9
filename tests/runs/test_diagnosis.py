"""A run names what is going wrong, and stays quiet about what is not."""

import random
import re

import pytest

from agent_r1 import train
from agent_r1.config.keys import canonical
from agent_r1.runs.diagnosis import diagnose
from tests.helpers.support import configure, read_metrics


def history(entropies, **latest):
    lines = [{"reward/mean": at / 500, "reward/acc": 0.4, "actor/entropy": each} for at, each in enumerate(entropies)]
    return [{"step": 0}, *lines[:-1], lines[-1] | latest]


def rewards(values):
    return [{"reward/mean": each, "reward/acc": 0.4, "actor/entropy": 0.2} for each in values]


@pytest.mark.parametrize(
    ("lines", "name", "says"),
    [
        (history([0.2], **{"rollout/no_signal_groups": 1.0}), "no_signal", "rollout.temperature"),
        (history([0.2], **{"rollout/no_signal_groups": 1.0, "reward/acc": 1.0}), "no_signal", "harder"),
        (history([0.2] * 5 + [0.1, 0.05] + [0.01] * 5), "entropy_collapsed", "entropy_target=0.1 "),
        ([line | {"reward/acc": 1} for line in history([1.6] * 5 + [0.02] * 5)], "entropy_collapsed", "harmless if"),
        (history([0.1] * 20 + [0.28] * 5), "entropy_ran_away", "from 0.1 to 0.28"),
        (history([0.5 * 1.001**step for step in range(1000)]), "entropy_ran_away", "from 0.5 to 1.4"),
        (history([0.2], **{"response_length/clip_ratio": 0.75}), "cut_off", "75% of the replies"),
        (history([0.2], **{"termination/response_too_long": 0.6}), "cut_off", "60% of the episodes"),
        (history([0.2], **{"episode/tool_calls": 4, "episode/malformed_tool_calls": 3}), "malformed_calls", "75%"),
        (history([0.2], **{"termination/prompt_too_long": 0.6}), "outgrown", "data.max_prompt_length"),
        (rewards([0.4] * 90), "flat", "in 90 iterations: from 0.4 to 0.4"),
        (rewards([0.1] * 50 + [0.4] * 150), "flat", "in 150 iterations"),
        (rewards([at / 5000 for at in range(3000)] + [0.6] * 600), "flat", "in 600 iterations"),
        (history([0.2], **{"actor/pg_clipfrac": 0.37}), "clipped", "cuts 37% of the tokens"),
        (history([0.2], **{"rollout/logprob_gap": 0.2}), "logprob_gap", "rollout_is=token"),
        (history([0.2], **{"episode/unused_calls": 1}), "unused_calls", "did not return"),
    ],
)
def test_each_fault_is_named_with_settings_that_exist(lines, name, says):
    (finding,) = diagnose(lines)
    assert finding.name == name and says in f"{finding.problem} {finding.advice}"
    canonical(dict.fromkeys(re.findall(r"[a-z_]+(?:\.[a-z_]+)+", finding.advice)), set(), "the advice")


def test_healthy_runs_get_no_finding():
    noise = random.Random(0)
    noisy = history([0.58, 0.33] + [noise.uniform(0.04, 0.16) for _ in range(200)])
    recovered = history([0.3] * 5 + [0.04] * 10 + [0.3] * 5)
    some_slips = history([0.2], **{"episode/tool_calls": 4, "episode/malformed_tool_calls": 2})
    one_flat_batch = history([0.2] * 4, **{"rollout/no_signal_groups": 1.0})
    some_clipping = history([0.2], **{"actor/pg_clipfrac": 0.15})
    solved = [line | {"reward/mean": 1.0, "reward/acc": 1.0} for line in history([0.2] * 100)[1:]]
    late_start = rewards([0.3] * 70 + [0.3 + at / 200 for at in range(40)])
    long_pause = rewards([0.2 + at / 300 for at in range(80)] + [0.47] * 100)
    for lines in (solved, late_start, long_pause, noisy, one_flat_batch, recovered, some_slips, some_clipping):
        assert not any(diagnose(lines[:end]) for end in range(len(lines) + 1))


def test_a_run_warns_once_and_its_folder_gives_the_same_finding(tiny_run, capsys):
    metrics = read_metrics(train(configure(*tiny_run, "data.max_response_length=1")))
    (finding,) = [each for each in diagnose(metrics) if each.name == "cut_off"]
    assert capsys.readouterr().out.count(f"are cut off. {finding.advice}") == 1
    assert metrics[-1]["rollout/logprob_gap"] < 1e-4
