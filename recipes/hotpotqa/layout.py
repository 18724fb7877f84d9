"""The three data sets, and where their files lie under `recipe.data_dir`: as in Agent-R1's release."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from agent_r1.errors import ConfigError, install_advice, suggest

QUESTIONS = "hotpotqa"
CORPUS_FILE = "hpqa_corpus.jsonl"
INDEX_FILE = "index.bin"


@dataclass(frozen=True)
class Dataset:
    name: str
    data_source: str
    question_files: dict[str, str]
    released_corpus: tuple[str, ...]
    corpus_megabytes: int

    @property
    def corpus_folder(self) -> str:
        return f"{self.name}_corpus"

    @property
    def pull_options(self) -> list[str]:
        return [] if self is HOTPOTQA else ["--dataset", self.name]

    def questions(self, data_dir: Path, split: str) -> Path:
        return data_dir / QUESTIONS / self.question_files[split]


def _for_evaluation(name: str, released_corpus: tuple[str, ...], megabytes: int) -> Dataset:
    return Dataset(name, name, {"validation": f"{name}_validation.parquet"}, released_corpus, megabytes)


HOTPOTQA = Dataset(
    "hotpotqa",
    "hotpotqa_distractor",
    {"train": "train.parquet", "validation": "validation.parquet"},
    (CORPUS_FILE, INDEX_FILE),
    2400,
)
TWO_WIKI = _for_evaluation("2wikimultihopqa", (CORPUS_FILE,), 2900)
MUSIQUE = _for_evaluation("musique", (CORPUS_FILE, INDEX_FILE), 650)
DATASETS = {dataset.name: dataset for dataset in (HOTPOTQA, TWO_WIKI, MUSIQUE)}


def validated_on(cross_eval: list[str]) -> list[Dataset]:
    for name in cross_eval:
        if name not in DATASETS:
            raise ConfigError(f"recipe.cross_eval: there is no data set '{name}'. {suggest(str(name), DATASETS)}")
    return [DATASETS[name] for name in dict.fromkeys([HOTPOTQA.name, *cross_eval])]


def dataset_of(data_source: str | None) -> Dataset:
    """The data set whose corpus a question of this source searches. An unknown source searches HotpotQA's."""
    return DATASETS.get(str(data_source).lower(), HOTPOTQA)


def require_extra() -> None:
    for module in ("faiss", "sentence_transformers"):
        if find_spec(module) is None:
            raise ConfigError(f"HotpotQA needs {module}. {install_advice('hotpotqa')}")
