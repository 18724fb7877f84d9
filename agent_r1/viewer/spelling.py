"""Token texts for rollout files that hold only ids, from the tokenizer in a checkpoint of the run."""

from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from agent_r1.errors import RunError
from agent_r1.runs.rollouts import TokenTexts
from agent_r1.viewer.files import RunFiles

TOKENIZERS = "checkpoints/step_*/huggingface/tokenizer.json"


class CheckpointSpeller:
    """Gives a reply's token texts from a checkpoint's tokenizer. Make one per request, as checkpoints come and go."""

    def __init__(self, files: RunFiles) -> None:
        # An evaluation has no checkpoint of its own, and was made with one of the run that holds it.
        found = (path for folder in (files.path, files.root) for path in sorted(folder.glob(TOKENIZERS), reverse=True))
        self._path = next((path for path in found if files.is_inside(str(path))), None)

    def __call__(self, ids: list[int], reply: str) -> list[str] | None:
        if self._path is None or not ids:
            return None
        tokenizer, texts = _load(self._path, self._path.stat().st_mtime_ns)
        # The run may have started over with another model since.
        return texts(ids) if reply in (tokenizer.decode(ids), tokenizer.decode(ids[:-1])) else None


@lru_cache(4)
def _load(path: Path, modified: int) -> tuple[Tokenizer, TokenTexts]:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise RunError(f"Cannot read {path} as a tokenizer ({error}). Restore the file, or remove it.") from error
    return tokenizer, TokenTexts(
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
    )
