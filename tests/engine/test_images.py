"""With images, sampling and training give the log-probs and the gradients of plain transformers."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch

from agent_r1.backends.local.learners import LocalLearners
from agent_r1.backends.local.sampling import SharedWeights
from agent_r1.chat.loading import load_chat_format
from agent_r1.content import marked
from agent_r1.data.tasks import load_training_tasks
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.trainer.advantages import training_steps
from tests.helpers import vision
from tests.helpers.support import configure


@pytest.fixture(scope="module", params=vision.NAMES)
def model(request, tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("model"), request.param)


def test_a_prompt_has_the_ids_that_the_processor_gives(model):
    pictures = [vision.picture(0), vision.picture(1, (24, 40))]
    parts = [{"type": "image", "image": each} for each in pictures]
    messages = [{"role": "user", "content": [parts[0], {"type": "text", "text": "or\n"}, parts[1]]}]
    chat, (with_marks, images) = load_chat_format(str(model)), marked(messages)
    prompt = chat.model_input(chat.render(with_marks, images=images), images)
    assert prompt.plain.tolist() == vision.Plain(model).prompt_ids(messages, pictures)
    unexpanded = chat.encode(chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    assert chat.image_marks.collapsed(prompt.array) == unexpanded


def rolled_out(model, tmp_path, *overrides):
    config = configure(*vision.gallery_run(model, tmp_path), *overrides)
    chat = load_chat_format(str(model), config)
    learners = LocalLearners(config, chat, False, print)
    sync = SharedWeights(learners, config, chat)
    episodes = asyncio.run(EpisodeRunner(config, chat, sync.sampler).run(load_training_tasks(config, print)))
    assert [episode.traceback for episode in episodes if episode.error] == []
    sync.release()
    return learners, episodes


def expected_logprobs(plain, episodes):
    for episode in episodes:
        shown = []
        for step, new in zip(episode.steps, vision.pictures_of(episode.task["seed"]), strict=True):
            shown += new
            yield plain.logprobs(step.prompt_ids, step.response_ids, shown)


@pytest.mark.parametrize(
    "settings",
    [[], ["model.train_vision=true", "actor.ppo_max_token_len_per_gpu=7"], ["model.use_prefix_tree=false"]],
    ids=["frozen", "trained, in small passes", "without a tree"],
)
def test_log_probs_and_gradients_over_several_turns(model, settings, tmp_path):
    plain = vision.Plain(model)
    if plain.model.config.model_type == "gemma3" and "model.use_prefix_tree=false" in settings:
        with pytest.raises(AssertionError, match="only on a prefix tree"):
            rolled_out(model, tmp_path, *settings)
        return
    learners, episodes = rolled_out(model, tmp_path, *settings)
    with closing(learners):
        items, expected = training_steps(episodes), list(expected_logprobs(plain, episodes))
        rows, flat = [item.row for item in items], torch.cat(expected)
        for found in ([item.step.logprobs for item in items], learners.policy.score(rows)):
            np.testing.assert_allclose(np.concatenate(found), flat.detach(), atol=1e-4)
        learners.policy.accumulate_gradients(rows, lambda batch: (batch.outputs["logprobs"].sum(), {}))
        flat.sum().backward()
        trained, theirs = learners.policy.runner.trainable(), dict(plain.model.named_parameters())
        trains_vision = "model.train_vision=true" in settings
        assert any("vis" in name for name in trained) == trains_vision
        for names in (
            [name for name in trained if ("vis" in name) == is_vision] for is_vision in {False, trains_vision}
        ):
            names = [name for name in names if theirs[name].grad is not None]
            found, wanted = (torch.cat([each[name].grad.flatten() for name in names]) for each in (trained, theirs))
            assert wanted.norm() > 0 and (found - wanted).norm() < 1e-3 * wanted.norm()
        assert trains_vision or learners.take_metrics()["images/encoded"] == 5


def test_a_small_budget_only_costs_encodings(tmp_path):
    model = vision.save_model(tmp_path / "model", "Gemma 3")
    learners, episodes = rolled_out(model, tmp_path, "model.image_cache_gb=1e-6", "rollout.cache_gb=1.1e-4",
                                    "data.max_prompt_length=200")  # fmt: skip
    with closing(learners), torch.no_grad():
        expected = torch.cat(list(expected_logprobs(vision.Plain(model), episodes)))
        found = [each for episode in episodes for step in episode.steps for each in step.logprobs]
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert learners.take_metrics()["images/encoded"] > 5 and learners.policy.runner.images._bytes <= 1000


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_placeholder_is_never_sampled_however_likely(model, temperature, tmp_path):
    config = configure(*vision.gallery_run(model, tmp_path), f"rollout.val_kwargs.temperature={temperature}")
    chat = load_chat_format(str(model), config)
    with closing(LocalLearners(config, chat, False, print)) as learners:
        bias = torch.zeros(chat.vocab_size).index_fill_(0, torch.tensor(chat.never_sampled), 20.0)
        learners.policy.runner.model.get_output_embeddings().bias = torch.nn.Parameter(bias)
        runner = EpisodeRunner(config, chat, SharedWeights(learners, config, chat).sampler)
        episodes = asyncio.run(runner.run(load_training_tasks(config, print), is_validation=True))
    sampled = {token for episode in episodes for step in episode.steps for token in step.response_ids}
    assert all(len(episode.steps) == 3 for episode in episodes) and sampled.isdisjoint(chat.never_sampled)
    assert chat.vision.placeholder in chat.never_sampled
