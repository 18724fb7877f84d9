"""A model that scores each of the policy's tokens."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from transformers import AutoTokenizer

from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify
from agent_r1.model.learner import Learner
from agent_r1.model.pretrained import load_model_config

KEY = "teacher.model.path"


def check_teacher(path: str, chat: ChatFormat, config: Config) -> None:
    trust = config.actor_rollout_ref.model.trust_remote_code
    model = load_model_config(path, KEY, trust).get_text_config()
    try:
        theirs = AutoTokenizer.from_pretrained(path, trust_remote_code=trust).get_vocab()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{KEY}: cannot load the tokenizer of '{path}'. Save it beside the model.") from error
    ours = chat.tokenizer.get_vocab()
    if model.vocab_size < len(ours) or any(theirs.get(token) != number for token, number in ours.items()):
        raise ConfigError(
            f"{KEY}: '{path}' has another tokenizer than the policy, so it cannot score the policy's tokens. Choose a "
            "teacher of the same family, or imitate its episodes with algorithm=sft."
        )


@contextmanager
def opened_teacher(path: str | None, chat: ChatFormat, config: Config, notify: Notify) -> Iterator[Learner | None]:
    """It runs in this process, whichever back end trains."""
    if path is None:
        yield None
        return
    import torch

    from agent_r1.backends.local.learners import LocalLearners

    own = config.model_copy(deep=True)
    plain: dict[str, object] = {"path": path, "lora_rank": 0, "lora_adapter_path": None, "train_only": []}
    if config.trainer.device == "cuda" and not torch.cuda.is_available():
        notify("This machine has no GPU, so the teacher runs on its CPU. Start the run on one that has, for speed.")
        own.trainer.device, plain["dtype"] = "cpu", "float32"
    own.actor_rollout_ref.model = own.actor_rollout_ref.model.model_copy(update=plain)
    own.actor_rollout_ref.actor.use_kl_loss = own.algorithm.use_kl_in_reward = False
    with closing(LocalLearners(own, chat, False, notify)) as learners:
        yield learners.policy
