"""A cross-encoder's judgement of how well a text meets a query."""

import os
import threading
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from agent_r1.errors import ConfigError

MAX_TOKENS = 512
PAIRS_PER_GPU_PASS = 32


class CrossEncoder:
    """Scores (query, text) pairs with any sequence classifier of one output, or two whose second means relevant."""

    def __init__(self, name: str, device: str) -> None:
        logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name))
            model, report = AutoModelForSequenceClassification.from_pretrained(
                os.path.expanduser(name), dtype=torch.float32, output_loading_info=True
            )
            self._model = model.to(device).eval()
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
            raise ConfigError(
                f"The selector '{name}' does not load on {device}: {str(error).splitlines()[0]} Check "
                "recipe.selector_model (a Hugging Face name or a folder), recipe.selector_device and your connection."
            ) from error
        if report["missing_keys"] or model.config.num_labels > 2:
            raise ConfigError(f"'{name}' is no trained classifier of one or two classes. Choose a cross-encoder.")
        # On a CPU one pair fills the cores. Alone in its pass, its score is the same to the last bit in any request.
        self._pairs_per_pass = 1 if self._model.device.type == "cpu" else PAIRS_PER_GPU_PASS
        self._lock = threading.Lock()

    def scores(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        with self._lock, torch.inference_mode():
            starts = range(0, len(pairs), self._pairs_per_pass)
            return [score for start in starts for score in self._one_pass(pairs[start : start + self._pairs_per_pass])]

    def _one_pass(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        queries, texts = map(list, zip(*pairs, strict=True))
        length = min(MAX_TOKENS, self._tokenizer.model_max_length)
        inputs = self._tokenizer(queries, texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
        logits = self._model(**inputs.to(self._model.device)).logits.double()
        return (logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1))[:, -1].tolist()
