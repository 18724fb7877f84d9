"""The Tinker back end, with the real SDK against the stand-in of tests/helpers/tinker_server.py."""

import asyncio
import json
import math
import os
from contextlib import contextmanager
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from agent_r1 import cli, train
from agent_r1.backends import choice
from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.backends.tinker import checks
from agent_r1.backends.tinker.download import download_adapter
from agent_r1.backends.tinker.learner import entropy_estimate
from agent_r1.chat.format import ChatFormat
from agent_r1.config.keys import ignored_keys
from agent_r1.errors import ConfigError, RunError
from agent_r1.model_input import ModelInput
from agent_r1.trainer.main_agent_ppo import main
from agent_r1.trainer.update import Updater
from tests.helpers import tiny
from tests.helpers.support import configure, expand, make_row, read_metrics, read_rollouts
from tests.helpers.tinker_server import API_KEY, serving
from tests.helpers.updates import Harness, assert_close, batch, each_token_once, episode, train_on
from tests.helpers.viewer import assert_opens

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")
TINKER = ["backend=tinker", "model.lora_rank=4"]


@pytest.fixture(autouse=True)
def service(tiny_model, tmp_path_factory, monkeypatch):
    """For every test, so that none can reach the hosted service, whatever the environment holds."""
    with serving(tiny_model, tmp_path_factory.mktemp("storage")) as stand_in:
        monkeypatch.setenv("TINKER_TELEMETRY", "")
        for name in [name for name in os.environ if name.startswith("TINKER_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("TINKER_BASE_URL", stand_in.url)
        monkeypatch.setenv("TINKER_API_KEY", API_KEY)
        yield stand_in


@pytest.fixture
def opened(tiny_model, chat, tmp_path):
    @contextmanager
    def open_backend(*overrides, chat=chat):
        config = configure(f"model.path={tiny_model}", "data.max_response_length=64", *TINKER, *overrides)
        warnings = []
        with choice.opened(config, chat, False, tmp_path, warnings.append) as backend:
            yield backend, Updater(config, backend.learners, 10, warnings.append), warnings

    return open_backend


@pytest.fixture
def run(tiny_run):
    return [*tiny_run, *TINKER, "data={train_batch_size:2,val_max_samples:2,max_response_length:3}", "rollout.n=3"]


def trained_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def fail(body):
    raise RuntimeError("out of capacity")


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "reinforce", "gspo", "gigpo"])
def test_updates_equal_those_of_the_local_back_end(algorithm, opened, service, tiny_model, chat):
    settings = [f"algorithm={algorithm}", "actor.kl_loss_coef=0.5", "algorithm.kl_ctrl.kl_coef=0.1"]
    settings += ["actor.optim={lr:1e-3,betas:[0.8,0.9],weight_decay:0.5}", "actor.optim.clip_grad=0.05"]
    settings += [f"actor.ppo_epochs={1 if algorithm == 'reinforce' else 2}"]
    local = Harness(tiny_model, chat, "model.lora_rank=4", *settings).drift()
    start = trained_weights(local.model)
    # Two episodes are the same, so that their gradients must add up on one sequence.
    episodes = [*batch(), episode("a", 0, [2], 0.7)]
    episodes[-1].id = "a:3"
    with opened(*settings) as (backend, updater, warnings):
        remote = service.adapters[backend.learners.policy.client.model_id]
        torch.nn.utils.vector_to_parameters(start.clone(), remote.optimizer.param_groups[0]["params"])
        for step in (1, 2):
            theirs, ours = train_on(local.updater, episodes, step), train_on(updater, episodes, step)
            assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-4)
            assert theirs["actor/grad_norm"] > 0.05
    assert_close(service.gradients[0], local.gradients[0])
    moved = trained_weights(local.model) - start
    assert (trained_weights(remote.model) - start - moved).norm() < 1e-2 * moved.norm()
    assert not warnings


def test_steps_that_extend_each_other_are_sent_once(opened, service):
    pairs = [([1, 2, 3, 4], [5, 6]), ([1, 9], [8]), ([1, 2], [3])]
    expected = [tiny.plain_logprobs(service.base, *pair).tolist() for pair in pairs]
    with opened() as (backend, _, _):
        for score in (backend.learners.policy.score, backend.learners.reference_logprobs):
            for ours, plain in zip(score([make_row(*pair) for pair in pairs]), expected, strict=True):
                assert ours.tolist() == pytest.approx(plain, abs=1e-5)
        metrics = backend.learners.take_metrics()
    assert (metrics["tokens/policy"], metrics["tokens/reference"]) == (5 + 2, 6 + 3)


def test_log_probs_that_do_not_line_up_are_refused(opened, service):
    def without_the_first(body, healthy=service.asample):
        response = healthy(body)
        response.prompt_logprobs = response.prompt_logprobs[4:]
        return response

    service.asample = without_the_first
    with opened() as (backend, _, _), pytest.raises(RunError, match="one log-prob per token"):
        backend.learners.reference_logprobs([make_row([1, 2], [3])])


def test_an_export_cannot_write_outside_its_folder(service, tmp_path):
    with pytest.raises(RunError, match="outside its folder"):
        download_adapter({"../escaped": f"{service.url}/files/any"}, tmp_path / "adapter", "base")


def test_the_entropy_estimate_is_unbiased_in_value_and_gradient():
    logits = torch.tensor([2.0, 0.5, -1.0, 0.0], requires_grad=True)
    expected = (logits.softmax(0).detach() * entropy_estimate(logits.log_softmax(0))).sum()
    exact = torch.distributions.Categorical(logits=logits).entropy()
    assert expected.item() == pytest.approx(exact.item())
    assert_close(torch.autograd.grad(expected, logits)[0], torch.autograd.grad(exact, logits)[0])


def test_the_entropy_bonus_of_a_stale_batch_is_the_exact_one(opened, service, tiny_model, chat):
    settings = ["trainer.max_staleness=1", "algorithm.rollout_correction.rollout_is_threshold=1e9"]
    settings += ["actor={use_kl_loss:false,entropy_coeff:1,entropy_target:null}", "actor.optim.clip_grad=1e9"]
    local = Harness(tiny_model, chat, "model.lora_rank=4", *settings).drift()
    episodes = each_token_once(local.model.config.vocab_size)
    with opened(*settings) as (backend, updater, _):
        remote = service.adapters[backend.learners.policy.client.model_id]
        torch.nn.utils.vector_to_parameters(trained_weights(local.model), remote.optimizer.param_groups[0]["params"])
        train_on(updater, episodes, 1)
    train_on(local.updater, episodes, 1)
    assert_close(service.gradients[0], local.gradients[0])


def test_a_batch_without_signal_still_takes_its_step(opened, service):
    with opened("actor.use_kl_loss=false") as (_, updater, _):
        assert train_on(updater, batch()[3:], 1)["actor/grad_norm"] == 0
    assert len(service.gradients) == 1


def test_a_loss_that_is_not_finite_never_reaches_the_service(opened, service):
    rows = [make_row([1, 2], [3])]
    with opened() as (backend, _, _):
        skipped = backend.learners.policy.update(rows, lambda batch: (batch.outputs["logprobs"].sqrt().sum(), {}), 0.1)
        assert math.isnan(skipped.grad_norm) and not service.gradients
        assert (
            0
            < backend.learners.policy.update(rows, lambda batch: (batch.outputs["logprobs"].sum(), {}), 0.1).grad_norm
            < 1e9
        )


def test_a_missing_gradient_norm_is_named_once_and_an_infinite_one_ends_the_run(opened, service):
    with opened("actor.ppo_epochs=2") as (_, updater, warnings):
        service.optim_step = lambda body: {}
        assert train_on(updater, batch()[:2], 1)["actor/skipped_updates"] == 0
        assert len(warnings) == 1 and "no gradient norm" in warnings[0]
        service.optim_step = lambda body: {"metrics": {"unclipped_grad_l2:mean": "Infinity"}}
        with pytest.raises(RunError, match="cannot be undone"):
            train_on(updater, batch()[:2], 2)


def test_replies_keep_the_token_that_ended_them(opened, service, chat):
    def sample(backend, **params):
        backend.sync.push()
        return asyncio.run(
            backend.sampler.sample(ModelInput.of([5, 6, 7]), SamplingParams(max_tokens=12, top_k=0, **params))
        )

    with opened() as (backend, _, _):
        whole = sample(backend, seed=2**62 + 1)
        assert whole.finish_reason == "length" and whole.token_ids != sample(backend, seed=2).token_ids
        assert whole.logprobs == pytest.approx(
            tiny.plain_logprobs(service.base, [5, 6, 7], whole.token_ids).tolist(), abs=1e-5
        )
        stop = chat.decode(whole.token_ids[:5], keep_special=True)[-3:]
        length = next(n for n in range(13) if stop in chat.decode(whole.token_ids[:n], keep_special=True))
        cut = sample(backend, seed=2**62 + 1, stop=("never written", stop))
        assert (cut.token_ids, cut.logprobs) == (whole.token_ids[:length], whole.logprobs[:length])
        assert cut.finish_reason == "stop" and len(service.bodies("save_weights_for_sampler")) == 1
    with opened(chat=ChatFormat(chat.tokenizer, [whole.token_ids[2]])) as (backend, _, _):
        ended = sample(backend, seed=2**62 + 1, stop=("never written",))
        assert (ended.token_ids, ended.finish_reason) == (whole.token_ids[:3], "stop")


def test_a_run_resumes_to_the_same_weights_and_exports(run, service, tmp_path, monkeypatch, capsys):
    run += ["actor.optim.lr_scheduler_type=constant", "tinker.checkpoint_ttl=7200", f"tinker.base_url={service.url}"]
    monkeypatch.setenv("TINKER_BASE_URL", f"{service.url}/overruled")
    straight = train(configure(*run, f"trainer.default_local_dir={tmp_path / 'straight'}"))
    train(configure(*run, "trainer.total_training_steps=1"))
    resumed = train(configure(*run))
    assert "Resuming from step 1" in capsys.readouterr().out and len(service.bodies("create_model")) == 2
    assert read_rollouts(resumed, "train_000002") == read_rollouts(straight, "train_000002")
    assert_opens(resumed, 2)
    adapters = [
        load_file(each / "checkpoints/step_2/huggingface/adapter_model.safetensors") for each in (straight, resumed)
    ]
    torch.testing.assert_close(*adapters)
    for line in read_metrics(straight)[1:]:
        assert line["rollout/logprob_gap"] < 1e-4 and line["actor/grad_norm"] > 0 and line["actor/entropy_coeff"] != 0

    pointer = json.loads((resumed / "checkpoints/step_2/tinker.json").read_text())
    assert pointer["format_version"] == 1 and {body["ttl_seconds"] for body in service.bodies("save_weights")} == {7200}
    assert cli.main(["export", str(resumed), str(tmp_path / "merged")]) == 0
    models = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), service.states[pointer["state_path"]].model
    exported, remote, base = (tiny.plain_logprobs(model, [1, 2], [3, 4]) for model in (*models, service.base))
    assert torch.allclose(exported, remote, atol=1e-4) and not torch.allclose(exported, base, atol=1e-2)

    assert [body["reason"]["type"] for body in service.bodies("finish")] == ["success"] * 3
    assert not service.bodies("telemetry")
    assert not any(API_KEY.encode() in file.read_bytes() for file in resumed.rglob("*") if file.is_file())


def test_a_name_with_a_context_suffix_goes_to_the_service_whole(run, service, tiny_model, tmp_path, capsys):
    service.name += ":peft:262144"
    policy = train(configure(*run, f"model.path={service.name}", "trainer.total_training_steps=1"))
    policy /= "checkpoints/step_1/huggingface"
    assert [body["base_model"] for body in service.bodies("create_model")] == [service.name]
    settings = json.loads((policy / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tiny_model)

    # The service's own log-probs are the reference, so a download that scales differently shows.
    for alpha, status in [(settings["lora_alpha"], 0), (20 * settings["lora_alpha"], 1)]:
        changed = {"lora_alpha": alpha, "target_modules": "all-linear"}
        (policy / "adapter_config.json").write_text(json.dumps(settings | changed))
        assert cli.main(["export", str(policy), str(tmp_path / f"merged{status}")]) == status
    assert "differs from the trained policy" in capsys.readouterr().err


def test_a_checkpoint_outlives_a_failed_download_and_explains_a_lost_state(opened, service, tmp_path, capsys):
    folder = tmp_path / "step_1"
    folder.mkdir()
    urls = {"adapter_config.json": f"{service.url}/files/missing?signature=secret"}
    service.external_weights_urls = lambda body: {"urls": urls, "expires": "2100-01-01T00:00:00Z"}
    with opened() as (backend, _, warnings):
        backend.learners.save(folder)
        assert "HTTP 404" in warnings[0] and "secret" not in warnings[0] and os.listdir(folder) == ["tinker.json"]
        backend.learners.load(folder)
        assert cli.main(["export", str(folder), str(tmp_path / "merged")]) == 1
        assert f"tinker checkpoint download {next(iter(service.states))}" in capsys.readouterr().err
        service.states.clear()
        with pytest.raises(RunError, match=r"(?s)loading tinker://.*checkpoint_ttl.*resume_mode=disable"):
            backend.learners.load(folder)
        for content, message in [('{"format_version": 2}', "newer agent_r1"), ("{", "Cannot read")]:
            (folder / "tinker.json").write_text(content)
            with pytest.raises(RunError, match=message):
                backend.learners.load(folder)


def test_one_failed_request_ends_the_run_and_blames_no_episode(run, service, tmp_path):
    healthy = service.asample
    service.asample = lambda body: (fail if len(service.bodies("asample")) == 4 else healthy)(body)
    with pytest.raises(RunError, match="Tinker failed while sampling.*out of capacity"):
        train(configure(*run, "trainer.max_failed_share=1"))
    assert not (tmp_path / "run/errors.jsonl").exists() and not service.gradients
    assert service.bodies("finish")[0]["reason"]["type"] == "errored"


def test_a_service_that_never_answers_is_given_up(opened, service):
    service.silent = ("forward_backward", "asample")
    with opened() as (backend, _, _):
        backend.sync.push()
        object.__setattr__(backend.learners._service, "timeout", 0.1)
        with pytest.raises(RunError, match="no answer within tinker.timeout=0.1 s while scoring"):
            backend.learners.policy.score([make_row([1], [2])])
        with pytest.raises(RunError):
            asyncio.run(backend.sampler.sample(ModelInput.of([1]), SamplingParams(max_tokens=1)))
        with pytest.raises(RunError, match="no answer within tinker.timeout=0.1 s while sampling"):
            backend.sync.release()


def test_a_wrong_key_model_or_length_is_refused_before_a_session(opened, service, monkeypatch):
    with pytest.raises(ConfigError, match="does not train 'Qwen/Other'. Choose from"), opened("model.path=Qwen/Other"):
        pass
    with pytest.raises(ConfigError, match="context of 2048 .* need 2049"), opened("data.max_prompt_length=1984"):
        pass
    monkeypatch.setenv("TINKER_API_KEY", "tml-wrong")
    with pytest.raises(RunError, match="(?s)Unknown API key.*TINKER_API_KEY"), opened():
        pass
    assert not service.bodies("create_session")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm=ppo", "needs a critic, which Tinker cannot train"),
        ("algorithm=steppo", "needs a critic, which Tinker cannot train"),
        ("model.lora_rank=0", "Set actor_rollout_ref.model.lora_rank"),
        ("model.target_modules=[q_proj]", "target_modules=all-linear"),
        ("rollout.temperature=0.7", "rollout.temperature=1"),
        ("tinker.checkpoint_ttl=60", "tinker.checkpoint_ttl=60"),
        ("tinker.base_url=''", "tinker.base_url"),
    ],
)
def test_what_tinker_cannot_do_is_refused_before_any_work(override, message, run, service, tmp_path, capsys):
    assert main(expand([*run, override])) == 1
    assert message in capsys.readouterr().err and not service.calls and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("profile", "named"), [("cpu", ["model.train_only", "entropy_coeff acts on an estimate"]), ("gpu", ["model.dtype"])]
)
def test_the_profiles_run_and_name_what_differs(profile, named, tiny_model, tmp_path, capsys):
    small = ["data={train_batch_size:1,val_max_samples:1,max_response_length:2}", "rollout.n=2"]
    small += ["trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}"]
    train(configure("recipe=countdown", f"profile={profile}", f"model.path={tiny_model}", *TINKER, *small))
    shown = " ".join(capsys.readouterr().out.split())
    assert all(words in shown for words in named) and read_metrics(tmp_path)[1]["rollout/errors"] == 0


@pytest.mark.parametrize(("backend", "ignored"), [("local", 1), ("verl", 1), ("tinker", 0)])
def test_other_back_ends_name_tinker_keys_as_ignored(backend, ignored):
    assert ignored_keys(configure(f"backend={backend}", "tinker.timeout=5")) == ["tinker.timeout"] * ignored


def test_a_missing_key_or_sdk_gets_its_command(monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY")
    with pytest.raises(ConfigError, match="export TINKER_API_KEY"):
        checks.check_machine(configure(), print)
    monkeypatch.setattr(metadata, "version", lambda name: "0.22.0")
    with pytest.raises(ConfigError, match="but 0.22.0 is installed"):
        checks.check_machine(configure(), print)
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution("not-installed").version)
    with pytest.raises(ConfigError, match=r"none is installed.*pip install .*\[tinker\]"):
        checks.check_machine(configure(), print)
