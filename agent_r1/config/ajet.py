"""Translating AgentJet's settings, which stand under an `ajet:` root, into ours."""

from typing import Any

from agent_r1.config.keys import flatten
from agent_r1.config.task_reader import TaskReaderConfig, respell

ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
GENERATION = "task_reader.data_generation"

# Of two keys that mean the same one of ours, the earlier wins.
OUR_NAMES = {
    "model.path": "actor_rollout_ref.model.path",
    "project_name": "trainer.project_name",
    "experiment_name": "trainer.experiment_name",
    "rollout.user_workflow": "rollout.user_workflow",
    "task_judge.judge_protocol": "task_judge.judge_protocol",
    "rollout.max_response_length_in_one_turn": "data.max_response_length",
    **{f"data.{key}": f"data.{key}" for key in ("train_batch_size", "max_prompt_length", "max_response_length")},
    "rollout.num_repeat": f"{ROLLOUT}.n",
    "rollout.val_kwargs.num_repeat": f"{ROLLOUT}.val_kwargs.n",
    "rollout.multi_turn.max_steps": f"{ROLLOUT}.agent.max_steps",
    "rollout.max_env_worker": f"{ROLLOUT}.agent.max_concurrency",
    **{
        f"rollout.{section}{key}": f"{ROLLOUT}.{section}{key}"
        for section in ("", "val_kwargs.")
        for key in ("temperature", "top_p", "top_k")
    },
    **{
        f"trainer_common.{key}": f"trainer.{key}"
        for key in ("total_epochs", "total_training_steps", "save_freq", "test_freq", "val_before_train")
    },
    **{f"trainer_common.{key}": key for key in ("algorithm.adv_estimator", "algorithm.use_kl_in_reward")},
    **{
        f"trainer_common.{key}": f"{ACTOR}.{key}" for key in ("optim.lr", "use_kl_loss", "kl_loss_coef", "kl_loss_type")
    },
    **{key: key for key in flatten(TaskReaderConfig().model_dump(), "task_reader.")},
    f"{GENERATION}.document_reader.document_path": f"{GENERATION}.document_path",
}
# What AgentJet's launcher keeps beside the root.
COMPANIONS = ("defaults", "hydra", "trinity")


def translate(flat: dict[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """The settings under our names, and the keys that mean nothing here. Our keys beside the root win."""
    theirs = {key.removeprefix("ajet."): value for key, value in flat.items() if key.startswith("ajet.")}
    if not theirs:
        return flat, []
    theirs = respell(theirs, source)
    companions = [key for key in flat if key.partition(".")[0] in COMPANIONS]
    ours = {key: value for key, value in flat.items() if not key.startswith("ajet.") and key not in companions}
    translated: dict[str, Any] = {}
    for key, our_name in OUR_NAMES.items():
        if key in theirs and our_name not in translated:
            translated[our_name] = theirs.pop(key)
    return translated | ours, [*(f"ajet.{key}" for key in theirs), *companions]
