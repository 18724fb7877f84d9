"""Images in verl's workers."""

import numpy as np
import pytest
import torch

from agent_r1.cli import main
from agent_r1.trainer.advantages import training_steps
from tests.engine.test_images import expected_logprobs, rolled_out
from tests.helpers import vision
from tests.helpers.support import configure, expand, read_metrics


@pytest.mark.parametrize("name", vision.NAMES)
def test_a_worker_scores_as_plain_transformers_does(name, machine, one_rank, tmp_path):
    model = vision.save_model(tmp_path / "model", name)
    local, episodes = rolled_out(model, tmp_path)
    local.close()
    with torch.no_grad():
        expected = torch.cat(list(expected_logprobs(vision.Plain(model), episodes)))
    verl = one_rank(configure(*vision.gallery_run(model, tmp_path), *machine.overrides, "model.dtype=float32"))
    found = verl.policy.score([item.row for item in training_steps(episodes)])
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)


def test_ranks_with_unequal_numbers_of_images_train_the_vision_weights_as_one_process_does(machine, tmp_path):
    model = vision.save_model(tmp_path / "model")
    settings = [*vision.gallery_run(model, tmp_path), "model.train_vision=true", "actor.use_kl_loss=true"]
    settings += ["trainer.total_training_steps=1", "actor.ppo_max_token_len_per_gpu=150"]
    on_verl = [*machine.overrides, f"trainer.n_gpus_per_node={machine.ranks}", "rollout.name=transformers"]
    assert main(["train", *expand([*settings, *on_verl])]) == 0
    vision.assert_sampled_by(model, tmp_path / "run", "train_000001", machine.sampler_tolerance)
    assert main(["train", *expand([*settings, f"trainer.default_local_dir={tmp_path}/local"])]) == 0
    theirs, ours = (read_metrics(tmp_path / name)[1]["actor/grad_norm"] for name in ("run", "local"))
    assert ours > 0 and theirs == pytest.approx(ours, rel=10 * machine.sampler_tolerance)
