"""Evaluators and judges under the default isolation."""

import pytest

from agent_r1.errors import FatalError
from tests.processes.workers.test_auto import agent, rewards  # noqa: F401

JUDGE = """
class Grader(Judge):
    def __init__(self, config):
        self.lock, self.seen = threading.Lock(), []
    def compute_reward(self, workflow_task, workflow_output):
        {}
        return LEVEL, True
LEVEL = 1
"""


@pytest.mark.parametrize(
    ("source", "variable"),
    [
        (JUDGE.format("self.seen.append(1)"), "Grader.judge.seen"),
        (JUDGE.format("self.seen.append(1)").replace("threading.Lock()", "None"), "evaluate.judge.seen"),
        ("SEEN = []\ndef Grader(task, episode):\n SEEN.append(1)\n return 1", "own.SEEN"),
    ],
    ids=["judge with a lock", "judge", "function"],
)
def test_one_that_keeps_state_stops_the_run(agent, source, variable):  # noqa: F811
    with pytest.raises(FatalError, match=f"Grader changed `{variable}`"):
        agent(source, "agent.evaluator=FILE:Grader")[1]()


def test_a_judge_is_built_in_its_worker_and_reads_the_trainers_values(agent):  # noqa: F811
    module, play = agent(JUDGE.format("pass"), "agent.evaluator=FILE:Grader")
    assert rewards(play()) == [1] * 3
    module.LEVEL = 2
    assert rewards(play()) == [2] * 3
