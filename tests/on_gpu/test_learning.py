import pytest
from transformers import AutoModelForCausalLM

from agent_r1 import train
from tests.helpers.doors import doors_task
from tests.helpers.support import configure, read_metrics


def test_a_model_that_was_published_in_bfloat16_learns_in_it(gpu, tmp_path):
    settings = [*doors_task(tmp_path / "model"), f"trainer={{device:{gpu},default_local_dir:{tmp_path / 'run'}}}"]
    AutoModelForCausalLM.from_pretrained(tmp_path / "model").bfloat16().save_pretrained(tmp_path / "model")
    history = read_metrics(train(configure(*settings, "model.dtype=bfloat16")))
    before, after = (line["val-core/default/acc/mean@50"] for line in (history[0], history[-1]))
    assert before < 0.1 and after > 0.9
    assert history[-2]["rollout/logprob_gap"] == pytest.approx(0, abs=0.03)
