"""A server that is running already."""

from contextlib import contextmanager

import pytest

from agent_r1 import AgentR1Error, train
from agent_r1.backends.vllm import process
from tests.helpers import tiny
from tests.helpers.support import configure, read_metrics


@pytest.fixture
def served(route, tiny_run, tmp_path):
    if route.on_verl:
        pytest.skip("scripts/test_vllm.sh runs these")
    # Long enough for the prefix cache, and the same in each iteration.
    common = [*tiny_run, *route.overrides(), "data.train_batch_size=80", "rollout.n=2", "trainer.resume_mode=disable"]

    @contextmanager
    def serve(*own):
        with process.started(configure(*common, *own), 600, tmp_path / "vllm.log") as server:
            server.wait_until_listening()

            def run(*overrides):
                history = read_metrics(train(configure(*common, *own, f"rollout.server={server.url}/v1", *overrides)))
                return max(line["rollout/logprob_gap_max"] for line in history[1:])

            yield run

    return serve


def test_full_weights(served, route):
    with served() as run:
        assert run() < route.tolerance
        for unfit, need in [
            ("model.lora_rank=4", "with --enable-lora"),
            ("rollout.top_p=0.9", "with --logprobs-mode raw_logprobs"),
            ("data.max_prompt_length=900", "with --max-model-len 905"),
        ]:
            with pytest.raises(AgentR1Error, match=need):
                run(unfit)


def test_adapters(served, route, tmp_path):
    with served("model.lora_rank=4") as run:
        assert run() < route.tolerance
        with pytest.raises(AgentR1Error, match="without --enable-lora"):
            run("model.lora_rank=0")
        other = tiny.save_model(tmp_path / "other", head_dim=64, initializer_range=0.3, tie_word_embeddings=True)
        with pytest.raises(AgentR1Error, match="disagrees with the policy"):
            run(f"model.path={other}")
