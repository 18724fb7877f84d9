"""Which Python the example scripts take."""

import subprocess
import sys

import pytest

from tests.helpers.support import ROOT

SCRIPT = 'source "$0"; use_checkout_environment() { PYTHON=own; }; use_environment gsm8k; echo "$PYTHON"'


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["agent_r1.egg-info"], "own"),
        (["agent_r1.egg-info", "hydra_core-1.dist-info"], "python"),
        (["agent_r1-1.dist-info"], "python"),
        ([], "own"),
    ],
)
def test_a_checkout_on_the_path_is_no_installation(tmp_path, folders, expected):
    for name in folders:
        (folder := tmp_path / name).mkdir()
        (folder / "PKG-INFO").write_text("Version: 1\nRequires-Dist: hydra-core>=1\nRequires-Dist: x; extra == 'a'\n")
        if name.endswith("dist-info"):
            (folder / "RECORD").write_text("PKG-INFO,,\n")
    for name in ("python", "python3"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONPATH": str(tmp_path)}
    command = ["bash", "-euc", SCRIPT, ROOT / "scripts/environment.sh"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected
