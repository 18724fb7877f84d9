import sys

import pytest

from tests.helpers.runs import Project


@pytest.fixture
def project(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return Project(tmp_path, tiny_model, capsys)
