import os
import sys

import pytest

from tests.helpers.processes import run_to_end
from tests.helpers.support import ROOT


@pytest.mark.skipif("AGENT_R1_TEST_SAMPLER" in os.environ, reason="these nodes have no GPU")
def test_workers_spread_over_nodes_keep_their_limits_and_outlive_the_loss_of_one(two_nodes, tiny_model, tmp_path):
    address, variables = two_nodes
    command = [sys.executable, "-m", "tests.on_verl.play_on_nodes", address, tiny_model]
    status, shown = run_to_end(command, tmp_path / "log", PYTHONPATH=str(ROOT), **variables)
    assert status == 0, shown
