"""A viewer of an empty folder in a browser, for the tests that write their own runs."""

import shutil

import pytest

from tests.helpers.browser import PATIENCE_MS, watched_page


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    from playwright.sync_api import expect

    from benchmarks.viewer import chromium, viewing

    expect.set_options(timeout=PATIENCE_MS)
    root = tmp_path_factory.mktemp("runs")
    with viewing(root) as (url, _), chromium() as browser:
        yield root, url, browser


@pytest.fixture
def runs(served):
    """The folder that the viewer watches, empty."""
    for run in served[0].iterdir():
        shutil.rmtree(run)
    return served[0]


@pytest.fixture
def visit(served, runs):
    with watched_page(*served[1:], width=1280, height=720) as go:
        yield go
