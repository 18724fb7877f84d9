"""What comes out is what trained: multimodal models, exports, starting adapters and remote code."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from agent_r1 import cli, train
from agent_r1.backends import choice
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.config.effects import effective_settings
from agent_r1.errors import ConfigError, RunError
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.manifest import Manifest
from agent_r1.runs.naming import run_directory
from tests.helpers import tiny
from tests.helpers.support import configure, make_row, read_rollouts

LORA = ["model.lora_rank=4", "actor.optim.lr=0.03"]
POLICY = "checkpoints/step_1/huggingface"
PROMPT, REPLY = [5, 9, 14], [20, 7, 33, 8]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LINEAR = {f"linear_{size}": 8 for size in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
PER_LAYER = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4, "global_head_dim": 8}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (
        LINEAR,
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
    "gemma3": ({}, VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": (PER_LAYER | {"pad_token_id": 2}, VISION | {"num_key_value_heads": 2, "head_dim": 8}),
}


def save_wrapper(folder, family):
    text, vision = WRAPPERS[family]
    tokenizer = tiny.byte_tokenizer()
    config = AutoConfig.for_model(
        family, text_config=tiny.SHAPE | {"vocab_size": 300} | text, vision_config=dict(vision)
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


@pytest.fixture
def one_step(tiny_run):
    return [*tiny_run, "trainer.total_training_steps=1", "data={train_batch_size:2,val_max_samples:2}"]


def export(source, output, *options):
    return cli.main(["export", str(source), str(output), *options])


@torch.no_grad()
def logprobs(model):
    return tiny.plain_logprobs(model, PROMPT, REPLY).numpy()


def architecture(folder):
    return json.loads((folder / "config.json").read_text())["architectures"]


def random_adapter(model, **settings):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings)).eval()


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_trains_on_text_and_comes_out_whole(family, lora, one_step, tmp_path):
    model, output = save_wrapper(tmp_path / "model", family), tmp_path / "exported"
    run = train(configure(*one_step, f"model.path={model}", *lora))
    assert export(run, output) == 0

    tiny.assert_sampled_by(AutoModelForImageTextToText.from_pretrained(output), read_rollouts(run, "val_000001"))
    assert architecture(output) == architecture(model)
    for source, name in [(model, "preprocessor_config.json"), (run / POLICY, "chat_template.jinja")]:
        assert (output / name).read_text() == (source / name).read_text()
    before, after = (load_file(folder / "model.safetensors") for folder in (model, output))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and changed and not any("vis" in name for name in changed)
    # A vLLM server that loaded the original model reads these names.
    (sent,) = map(load_file, (run / POLICY).glob("*.safetensors"))
    assert all(".model.language_model." in name for name in sent) if lora else sent.keys() == before.keys()


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5", []), ("qwen3_5", LORA), ("gemma3", LORA)])
def test_a_checkpoint_written_through_the_causal_class_resumes_and_exports(family, lora, chat, tmp_path):
    """As the first release wrote them: Qwen3.5 without its wrapper, and Gemma 3 with adapters on its tower."""
    model, run = save_wrapper(tmp_path / "model", family), tmp_path / "run"
    old = AutoModelForCausalLM.from_pretrained(model)
    saved = random_adapter(old, target_modules="all-linear", lora_alpha=32) if lora else old
    old.get_decoder().norm.weight.data += 0 if lora else 0.3
    saved.save_pretrained(run / POLICY)
    chat.tokenizer.save_pretrained(run / POLICY)
    moments = {f"{name}/exp_avg": w.detach() + 1 for name, w in old.named_parameters() if w.requires_grad}
    save_file(moments, run / "checkpoints/step_1/policy_optimizer.safetensors")
    config = configure(f"model.path={model}", "model.train_only=[]", *lora)
    RunFolder(run).describe(config, Manifest(effective_settings(config)))

    assert export(run, tmp_path / "exported") == 0 and architecture(tmp_path / "exported") == architecture(model)
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "exported")
    np.testing.assert_allclose(logprobs(exported), logprobs(old), atol=1e-3)
    learners = LocalLearners(config, chat, False, print)
    learners.load(run / "checkpoints/step_1")
    np.testing.assert_allclose(learners.policy.score([make_row(PROMPT, REPLY)])[0], logprobs(old), atol=1e-3)
    for weight in learners.policy.runner.trainable().values():
        assert torch.equal(learners.policy.optimizer.state[weight]["exp_avg"], weight + 1)


def test_an_adapter_on_tied_embeddings_exports_in_either_dtype(one_step, tmp_path):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    run = train(configure(*one_step, f"model.path={model}", *LORA, "model.target_modules=[embed_tokens,v_proj]"))
    assert export(run, tmp_path / "exact") == export(run, tmp_path / "small", "--dtype", "bfloat16") == 0
    tiny.assert_sampled_by(AutoModelForCausalLM.from_pretrained(tmp_path / "exact"), read_rollouts(run, "val_000001"))
    exact, small = (load_file(tmp_path / name / "model.safetensors") for name in ("exact", "small"))
    torch.testing.assert_close(small, {name: weight.bfloat16() for name, weight in exact.items()}, atol=0, rtol=0)
    assert AutoConfig.from_pretrained(tmp_path / "small").dtype == torch.bfloat16


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
def test_a_checkpoint_that_is_not_the_trained_policy_is_not_exported(lora, one_step, tmp_path, capsys):
    policy = train(configure(*one_step, *lora)) / POLICY
    (file,) = policy.glob("*.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    faults = {
        "have no place|lacks": {name.replace("self_attn", "attention"): weight for name, weight in weights.items()},
        "lacks": dict(list(weights.items())[1:]),
        "differs from the trained policy": {name: 0.9 * weight for name, weight in weights.items()},
    }
    for message, damaged in faults.items():
        save_file(damaged, file)
        assert export(policy, tmp_path / "exported") == 1 and not (tmp_path / "exported").exists()
        said = " ".join(capsys.readouterr().err.split())
        assert any(words in said for words in message.split("|"))


@pytest.fixture
def adapter(tiny_model, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    random_adapter(base, target_modules=["q_proj", "up_proj"], lora_alpha=6).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_training_starts_from_an_adapter_which_stays_the_reference(adapter, one_step, tiny_model, chat, tmp_path):
    start = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    config = configure(*one_step, *LORA, f"model.lora_adapter_path={adapter}", "actor.use_kl_loss=true")
    run = train(config)
    tiny.assert_sampled_by(start, read_rollouts(run, "train_000001"))
    assert export(run, tmp_path / "exported") == cli.main(["eval", str(run), "--output", str(tmp_path / "eval")]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    tiny.assert_sampled_by(exported, read_rollouts(run, "val_000001") + read_rollouts(tmp_path / "eval", "val_000000"))

    learners, rows = LocalLearners(config, chat, True, print), [make_row(PROMPT, REPLY)]
    assert not any(weight.any() for name, weight in learners.critic.runner.trainable().items() if "lora_B" in name)
    learners.critic = None
    learners.load(run / "checkpoints/step_1")
    np.testing.assert_allclose(learners.reference_logprobs(rows)[0], logprobs(start), atol=1e-4)
    np.testing.assert_allclose(learners.policy.score(rows)[0], logprobs(exported), atol=1e-4)
    assert not np.allclose(logprobs(start), logprobs(exported), atol=1e-2)
    with pytest.raises(RunError, match="holds a run with .*lora_adapter_path"):
        train(configure(*one_step, *LORA))


def test_a_starting_adapter_must_suit_the_run(adapter, tiny_model, chat, tmp_path):
    given = [f"model.path={tiny_model}", "model.lora_rank=4", f"model.lora_adapter_path={adapter}"]
    assert run_directory(configure(*given)) != run_directory(configure(*given[:2]))
    for override, message in {
        "model.lora_rank=0": "lora_rank=4",
        f"model.lora_adapter_path={tiny_model}": "lora_adapter_path: Cannot read",
        f"model.path={tiny.save_model(tmp_path / 'wider', hidden_size=64)}": "does not fit",
    }.items():
        with pytest.raises(ConfigError, match=message):
            LocalLearners(configure(*given, override), chat, False, print)
    with pytest.raises(ConfigError, match="Remove actor_rollout_ref.model.lora_adapter_path"):
        choice.check_config(configure(*given, "backend=tinker"), print)


OWN_CODE = """from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(one_step, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    settings = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(settings))

    with pytest.raises(ConfigError, match="actor_rollout_ref.model.trust_remote_code=true"):
        train(configure(*one_step, f"model.path={model}"))
    for steps in (1, 2):
        trusting = [f"model.path={model}", "model.trust_remote_code=true", f"trainer.total_training_steps={steps}"]
        run = train(configure(*one_step, *trusting))
    assert export(run, tmp_path / "exported") == 1 and "--trust-remote-code" in capsys.readouterr().err
    assert export(run, tmp_path / "exported", "--trust-remote-code", "--dtype", "bfloat16") == 0
    assert architecture(tmp_path / "exported") == ["OwnForCausalLM"] and (tmp_path / "exported/own.py").is_file()
