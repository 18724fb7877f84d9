"""The teacher for on-policy distillation: a model that scores each of the policy's tokens."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache

import numpy as np

from agent_r1.backends.protocols.learner import Learner, Loss, TrainingSample, UpdateResult
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.pretrained import load_model_config
from agent_r1.config.schema import Config
from agent_r1.engine.images import images_in
from agent_r1.errors import ConfigError, Notify, RunError

KEY = "teacher.model.path"
SHARED_VOCABULARY = 0.9
"""The least share of the policy's ordinary tokens that a teacher of its family has too."""


class Teacher:
    """Scores rows of the policy's ids with a model whose ids, added tokens and stop tokens may differ."""

    def __init__(self, model: Learner, theirs: ChatFormat, ours: ChatFormat) -> None:
        self._model, self._visions = model, (ours.vision, theirs.vision)
        self._spell = cache(lambda token: theirs.encode(ours.decode([token], keep_special=True)))
        vocabulary, self._ids = theirs.tokenizer.get_vocab(), np.full(max(ours.vocab_size, len(ours.tokenizer)), -1)
        for token, number in ours.tokenizer.get_vocab().items():
            self._ids[number] = vocabulary.get(token, -1)
        self._ids[self._ids >= theirs.vocab_size] = -1
        # Ids that only pad the embeddings stand for each other where both models have them.
        padding = np.arange(max(len(ours.tokenizer), len(theirs.tokenizer)), min(ours.vocab_size, theirs.vocab_size))
        self._ids[padding] = padding
        self.policy_stops = sorted(token for token in ours.eos_ids if token < ours.vocab_size)
        own_end = min(theirs.eos_ids, default=-1) if theirs.turn_end is None else theirs.turn_end
        self._ids[[token for token in self.policy_stops if self._ids[token] < 0]] = own_end
        self._stops = {*theirs.eos_ids, *self._ids[self.policy_stops].tolist()} & set(range(theirs.vocab_size))

    def score(self, rows: Sequence[TrainingSample]) -> list[np.ndarray]:
        """Each target's log-prob: at a stop token that of stopping at all, and NaN for an id without text."""
        translated = [self._translated(row) for row in rows]
        own = [row for row, _ in translated if len(row.targets)]
        scores = with_stops_merged(self._model, own, self._stops)
        if any(np.isnan(each).any() for each in scores):
            raise RunError(f"The teacher gave a log-prob that is not a number. Check the weights of {KEY}.")
        remaining, found = iter(scores), []
        for row, (_, owners) in zip(rows, translated, strict=True):
            sums = np.bincount(owners, next(remaining) if len(owners) else None, len(row.targets))
            found.append(np.where(np.bincount(owners, minlength=len(sums)) > 0, sums, np.nan))
        return found

    def _translated(self, row: TrainingSample) -> tuple[TrainingSample, np.ndarray]:
        """The row in the teacher's ids, and for each of its targets the index of the policy's target that it spells."""
        is_image = row.tokens < 0
        for image in images_in(row.tokens):
            ours, theirs = (each and each.view(image)[1:] for each in self._visions)
            if ours != theirs:
                raise RunError(f"The teacher does not take images as the policy does. Set {KEY} to one of its family.")
        ids = np.where(is_image, row.tokens, self._ids[row.tokens.clip(0)])
        if (is_known := is_image | (ids >= 0)).all():
            return TrainingSample(ids, row.targets, {}), np.arange(len(row.targets))
        pieces = [[ids[at]] if is_known[at] else self._spell(int(token)) for at, token in enumerate(row.tokens)]
        places = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
        targets = np.flatnonzero(np.isin(places, row.targets))
        tokens = np.array([token for piece in pieces for token in piece])
        return TrainingSample(tokens, targets, {}), np.searchsorted(row.targets, places[targets])

    def update(self, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        raise NotImplementedError("A teacher is not trained.")


def with_stops_merged(
    model: Learner, rows: Sequence[TrainingSample], stops: Collection[int], known: Sequence[np.ndarray] | None = None
) -> list[np.ndarray]:
    """The rows' log-probs, with the probabilities of all stop tokens summed at each stop.

    `known` gives the rows' own log-probs, which are then not computed again.
    """
    others, places = [], []
    for number, row in enumerate(rows):
        for index in np.flatnonzero(np.isin(row.tokens[row.targets], list(stops))):
            at = row.targets[index]
            for stop in sorted(set(stops) - {row.tokens[at]}):
                others.append(TrainingSample(np.append(row.tokens[:at], stop), row.targets[index : index + 1], {}))
                places.append((number, index))
    # In one call, so that the other stop tokens share their rows' passes.
    wanted = [*(rows if known is None else ()), *others]
    scores = [*(known or ()), *(model.score(wanted) if wanted else ())]
    merged = [np.array(each, np.float64) for each in scores[: len(rows)]]
    for (number, index), (score,) in zip(places, scores[len(rows) :], strict=True):
        merged[number][index] = np.logaddexp(merged[number][index], score)
    return merged


def check_teacher(path: str, chat: ChatFormat, config: Config) -> None:
    theirs = _chat_format(path, config).tokenizer.get_vocab()
    ordinary = chat.tokenizer.get_vocab().keys() - chat.tokenizer.get_added_vocab().keys()
    if len(ordinary & theirs.keys()) < SHARED_VOCABULARY * len(ordinary):
        raise ConfigError(
            f"{KEY}: '{path}' has another tokenizer than the policy, so it cannot score the policy's tokens. Choose a "
            "teacher of the same family, or imitate its episodes with algorithm=sft."
        )


def _chat_format(path: str, config: Config) -> ChatFormat:
    """The teacher's chat format, from its own template, which says how it ends a turn."""
    own = Config().model_copy(deep=True)
    own.actor_rollout_ref.model.trust_remote_code = trust = config.actor_rollout_ref.model.trust_remote_code
    own.actor_rollout_ref.model.image_processor = config.actor_rollout_ref.model.image_processor
    load_model_config(path, KEY, trust)
    try:
        return load_chat_format(path, own)
    except ConfigError as error:
        raise ConfigError(f"{KEY}: {error}") from error


@contextmanager
def opened_teacher(path: str | None, chat: ChatFormat, config: Config, notify: Notify) -> Iterator[Teacher | None]:
    """Load the teacher, if there is one, in this process, whichever back end trains."""
    if path is None:
        yield None
        return
    import torch

    from agent_r1.backends.local.learners import LocalLearners

    own, theirs = config.model_copy(deep=True), _chat_format(path, config)
    plain: dict[str, object] = {"path": path, "lora_rank": 0, "lora_adapter_path": None, "train_only": []}
    plain |= {"quantization": None, "train_vision": False}
    if config.trainer.device == "cuda" and not torch.cuda.is_available():
        notify("This machine has no GPU, so the teacher runs on its CPU. Start the run on one that has, for speed.")
        own.trainer.device, plain["dtype"] = "cpu", "float32"
    own.actor_rollout_ref.model = own.actor_rollout_ref.model.model_copy(update=plain)
    own.actor_rollout_ref.actor.use_kl_loss = own.algorithm.use_kl_in_reward = False
    with closing(LocalLearners(own, theirs, False, notify, trains=False)) as learners:
        yield Teacher(learners.policy, theirs, chat)
