"""Detecting near-duplicate texts by their wording, which needs no model and works in any script."""

import re
import unicodedata
from array import array
from collections import defaultdict

import numpy as np

GRAM_LENGTH = 3


class DuplicateFilter:
    """Filters out near-duplicates, by the Jaccard index of character trigrams. Case and punctuation are ignored."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._sizes = array("i")
        self._texts_with: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))

    def admit(self, text: str) -> bool:
        """Whether the text is less similar than the threshold to all admitted before. If so, it is remembered."""
        grams = _grams(text)
        shared = np.bincount(np.concatenate([self._texts_with[gram] for gram in grams]), minlength=len(self._sizes))
        if np.any(shared / (np.array(self._sizes) + len(grams) - shared) >= self._threshold):
            return False
        for gram in grams:
            self._texts_with[gram].append(len(self._sizes))
        self._sizes.append(len(grams))
        return True


def _grams(text: str) -> set[str]:
    # Operators stay: 2 + 3 and 2 * 3 are different questions.
    words = " ".join(re.findall(r"\w+|[-+*/=<>^%]", unicodedata.normalize("NFKC", text).casefold()))
    return {words[start : start + GRAM_LENGTH] for start in range(max(1, len(words) - GRAM_LENGTH + 1))}
