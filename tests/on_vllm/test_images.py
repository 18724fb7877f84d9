"""Images through real vLLM, as a server and as verl's replica."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from agent_r1.chat.loading import load_chat_format
from agent_r1.cli import main
from tests.helpers import vision
from tests.helpers.support import expand, read_metrics


def test_a_run_samples_as_plain_transformers_does(route, tmp_path):
    model = vision.save_model(tmp_path / "model", head_dim=64, initializer_range=0.1)
    # vLLM's log-probs leave out the tokens that are never sampled, to which a trained model gives no weight either.
    weights = load_file(file := model / "model.safetensors")
    for name in ("model.text_model.embed_tokens.weight",):
        weights[name][:, 0] = 3
    weights["lm_head.weight"][list(load_chat_format(str(model)).never_sampled), 0] = -torch.tensor(20.0)
    save_file(weights, file, {"format": "pt"})
    tiles = [] if route.on_verl else ["model.image_processor.size.longest_edge=32"]
    settings = [*vision.gallery_run(model, tmp_path), *route.overrides(), *tiles, "actor.optim.lr=1e-3"]
    assert main(["train", *expand([*settings, "model.train_vision=true", "trainer.max_actor_ckpt_to_keep=2"])]) == 0
    run = tmp_path / "run"
    vision.assert_sampled_by(run / "checkpoints/step_1/huggingface", run, "train_000002", route.tolerance)
    for line in read_metrics(run)[1:]:
        assert line["actor/grad_norm"] > 0 and line["rollout/logprob_gap_max"] == pytest.approx(0, abs=route.tolerance)
