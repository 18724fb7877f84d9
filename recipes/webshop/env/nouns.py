"""The nouns of a title, by the spaCy model that the original's score uses."""

import shlex
import sys
import threading
from importlib.util import find_spec
from types import ModuleType

from agent_r1.errors import ConfigError, install_advice

MODEL = "en_core_web_sm"
UNUSED_COMPONENTS = ("ner", "lemmatizer", "senter")


def require_packages() -> None:
    """Raise unless the packages and the spaCy model that WebShop needs are installed. No substitute scores the same."""
    python = shlex.quote(sys.executable)
    if missing := [name for name in ("spacy", "thefuzz", "tantivy") if find_spec(name) is None]:
        raise ConfigError(f"WebShop needs {', '.join(missing)}. {install_advice('webshop')}")
    if find_spec(MODEL) is None:
        raise ConfigError(
            f"WebShop's score needs spaCy's English model. This installs it:\n    {python} -m spacy download {MODEL}"
        )


class NounFinder:
    """Finds the nouns of a title, in lower case. Any number of threads may call it."""

    def __init__(self) -> None:
        # The parser stays: rules that set a word's part of speech read its labels.
        self._pipeline = _import_spacy().load(MODEL, exclude=UNUSED_COMPONENTS)
        self._lock = threading.Lock()

    def __call__(self, title: str) -> list[str]:
        with self._lock:
            return [token.text.lower() for token in self._pipeline(title) if token.pos_ in ("NOUN", "PROPN")]


def _import_spacy() -> ModuleType:
    """Import spaCy with torch hidden. Loading torch would triple the import's time, and this model does not use it."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import spacy
    finally:
        if hidden:
            del sys.modules["torch"]
    return spacy
