"""The files under examples/, on a tiny model."""

from transformers import AutoModelForCausalLM

from agent_r1.config.load import as_override
from agent_r1.registry import load_module
from agent_r1.trainer.arguments import as_settings
from tests.helpers import tiny
from tests.helpers.support import ROOT, play, read_metrics, read_rollouts

SMALL = {
    "profile": "cpu",
    "rollout.n": 2,
    "data": {"train_batch_size": 2, "val_max_samples": 2, "max_response_length": 4, "max_prompt_length": 3000},
    "trainer.total_training_steps": 2,
}


def example(name):
    return load_module(str(ROOT / f"examples/environments/{name}.py"))


def assert_trained_twice(run, model):
    """Every rollout was played and recorded, with the tokens and log-probs of plain transformers."""
    assert [line["rollout/errors"] for line in read_metrics(run)[1:]] == [0, 0]
    first, second = (read_rollouts(run, f"train_00000{step}") for step in (1, 2))
    assert [len({row["episode_id"] for row in rows}) for rows in (first, second)] == [4, 4]
    tiny.assert_sampled_by(AutoModelForCausalLM.from_pretrained(model), first)


def played(chat, replies, task, reward=None, evaluator=None, flow=None, tools=(), **more):
    settings = as_settings(None, None, reward, evaluator, None, flow, tools) | {"data.max_prompt_length": 3000} | more
    (episode,), prompts = play(chat, replies, [task], *map(as_override, settings, settings.values()))
    return episode, prompts
