"""The real libraries, with their default settings. Nothing here leaves this machine."""

import importlib.util

import pytest

OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(autouse=True)
def installed_and_offline(monkeypatch, tmp_path):
    if not importlib.util.find_spec("dspy"):
        pytest.skip("the frameworks are not installed: scripts/test_frameworks.sh runs these")
    for name, value in (OFFLINE | {"DSPY_CACHEDIR": str(tmp_path / "dspy")}).items():
        monkeypatch.setenv(name, value)
