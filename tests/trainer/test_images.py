"""Runs with images, together with the other features."""

import json

import pytest
import torch
from safetensors.torch import load_file

from agent_r1.cli import main
from tests.helpers import vision
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import expand, read_metrics, read_rollouts, write_jsonl

LENGTH = "custom_reward_function={path:tests.helpers.agents,name:length_score}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("model"))


def train(*overrides):
    assert main(["train", *expand(overrides)]) == 0


def weights(run, step):
    return load_file(next(run.glob(f"checkpoints/step_{step}/huggingface/*.safetensors")))


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=gigpo", "actor.use_kl_loss=true"],
        ["algorithm=ppo", "model.lora_rank=2", "model.image_processor.size.longest_edge=32"],
        ["algorithm=steppo", "model.train_vision=true", "actor.use_kl_loss=true"],
        ["algorithm=gspo", "model.train_vision=true", "model.lora_rank=2", "actor.use_kl_loss=true"],
    ],
    ids=" ".join,
)
def test_a_run_resumes_to_the_same_weights_and_its_export_gives_its_log_probs(model, settings, tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    settings = [*vision.gallery_run(model, tmp_path), "trainer={critic_warmup:0,val_before_train:false}", *settings]
    train(*settings, "trainer.total_training_steps=1")
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    train(*settings)
    vision.assert_sampled_by(tmp_path / "export", run, "train_000002")
    train(*settings, f"trainer.default_local_dir={other}")
    torch.testing.assert_close(weights(run, 2), weights(other, 2), atol=0, rtol=0)
    changed = {name for name, each in weights(run, 2).items() if not each.equal(weights(run, 1)[name])}
    assert changed and any("vision" in name for name in changed) == ("model.train_vision=true" in settings)
    assert len(list((run / "images").iterdir())) == 5
    if "model.train_vision=true" not in settings:
        assert sum(line.get("images/encoded", 0) for line in read_metrics(other)) == 5


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=rloo", "trainer.max_staleness=1", "agent.isolation=auto", "agent.evaluator='{here}:by_prompt'"],
        ["algorithm=distill", "teacher.model.path={model}"],
        ["algorithm=reinforce", "model.dtype=bfloat16", "model.enable_gradient_checkpointing=true"],
    ],
    ids=lambda settings: settings[0],
)
def test_other_ways_to_train(model, settings, tmp_path):
    train(*vision.gallery_run(model, tmp_path), *(each.format(model=model, here=__name__) for each in settings))
    first = read_metrics(tmp_path / "run")[1]
    if "teacher/kl" in first:
        assert abs(first["teacher/kl"]) < 1e-4
    else:
        assert first["actor/grad_norm"] > 0
    vision.assert_sampled_by(model, tmp_path / "run", "train_000001", 0.5 if "bfloat16" in settings[1] else 1e-4)


def by_prompt(task, episode):
    assert min(episode.steps[0].prompt_ids) >= 0
    return sum(episode.steps[-1].response_ids) % 7 / 7


@pytest.fixture
def questions(tmp_path):
    for number in range(4):
        vision.picture(number).save(tmp_path / f"{number}.png")
    rows = [{"question": "<image>Which?", "image": f"{number}.png", "answer": "1"} for number in range(4)]
    return write_jsonl(tmp_path / "questions.jsonl", rows)


def test_an_endpoints_episodes_and_a_runs_own_are_imitated_with_their_images(model, questions, tmp_path, capsys):
    with chat_endpoint(lambda request: "1") as endpoint:
        flags = ["--base-url", endpoint.url, "--model", "m", "--output", str(tmp_path / "eval")]
        assert main(["eval", str(questions), *expand([f"agent.evaluator='{__name__}:always'"]), *flags]) == 0
    assert len({request["messages"][0]["content"][0]["image_url"]["url"] for request in endpoint.requests}) == 4
    assert "base64" not in json.dumps(read_rollouts(tmp_path / "eval", "val_000000"))
    small = [f"model.path={model}", "data={train_batch_size:2,max_response_length:4}", "trainer.total_training_steps=1"]
    right = f"agent.evaluator='{__name__}:always'"
    train(*small, f"data.train_files={questions}", right, "rollout.n=2", f"trainer.default_local_dir={tmp_path}/rl")
    for source in ("eval", "rl"):
        run = tmp_path / f"from-{source}"
        train(*small, "algorithm=sft", f"data.train_files={tmp_path / source}", f"trainer.default_local_dir={run}")
        rows, plain = read_rollouts(run, "train_000001"), vision.Plain(model)
        with torch.no_grad():
            logprobs = [
                plain.logprobs(r["prompt_ids"], r["response_ids"], vision.stored_pictures(run, r)) for r in rows
            ]
        assert all(len(row["images"]) == 1 for row in rows)
        assert read_metrics(run)[1]["actor/loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
    assert main(["eval", str(tmp_path / "rl"), "--output", str(tmp_path / "again")]) == 0
    assert main(["debug", *expand([*small, f"data.train_files={questions}", right])]) == 0
    assert "base64" not in capsys.readouterr().out


def always(task, episode):
    return True


def test_what_cannot_be_shown_is_refused_before_training(model, tiny_model, questions, tmp_path, capsys):
    settings = [f"data.train_files={questions}", LENGTH, "data.train_batch_size=2"]
    settings.append(f"trainer.default_local_dir={tmp_path}/run")
    for more, message in {
        (f"model.path={tiny_model}",): "takes only text",
        (f"model.path={model}", "data.max_prompt_length=30"): "over the limit of 30",
        (f"model.path={model}", "model.image_processor.sise=3"): "Did you mean 'size'",
    }.items():
        assert main(["train", *expand([*settings, *more])]) == 1
        said = " ".join(capsys.readouterr().err.split())
        assert message in said and ("questions.jsonl:" in said or "sise" in said)
    assert not (tmp_path / "run/rollouts").exists()
