"""The settings under `task_reader`. docs/data.md says what each does."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat
from pydantic import PositiveInt as Count

from agent_r1.config.fields import Names, Operational, Section, TrainingOnly, ValidationOnly
from agent_r1.config.urls import is_base_url
from agent_r1.errors import ConfigError

MAX_GENERATED_TASKS = 20_000
REQUIRED = {
    "huggingface_dat_repo": ("dataset_path",),
    "env_service": ("env_url", "env_type"),
    "data_generation": ("document_path", "llm_model"),
}


def _http_url(text: str) -> str:
    if not is_base_url(text, may_hold_password=True):
        raise ValueError("write it like http://127.0.0.1:8080")
    return text.rstrip("/")


Url = Annotated[str, AfterValidator(_http_url)]


class SplitFilesConfig(Section):
    file_path: Names = []


class DatasetFileConfig(Section):
    training: TrainingOnly[SplitFilesConfig] = SplitFilesConfig()
    validation: ValidationOnly[SplitFilesConfig] = SplitFilesConfig()


class HuggingFaceConfig(Section):
    dataset_path: str | None = None
    dataset_name: str | None = None
    training_split: str = "train"
    validation_split: ValidationOnly[str | None] = None
    max_gb: Operational[PositiveFloat] = 2.0


class EnvServiceConfig(Section):
    env_url: Url | None = None
    env_type: str | None = None
    training_split: str = "train"
    validation_split: ValidationOnly[str | None] = "val"
    timeout: Operational[PositiveFloat] = 60.0


class DataGenerationConfig(Section):
    document_path: Names = []
    query_file: str | None = None
    task_num: Annotated[int, Field(ge=1, le=MAX_GENERATED_TASKS)] = 100
    llm_model: str | None = None
    base_url: Url | None = None
    api_key_env: Operational[str] = "OPENAI_API_KEY"
    temperature: NonNegativeFloat = 1.0
    chunk_size: Annotated[int, Field(ge=100)] = 4000
    similarity_threshold: Annotated[float, Field(gt=0, le=1)] = 0.8
    num_workers: Operational[Count] = 8
    timeout: Operational[PositiveFloat] = 120.0


class TaskReaderConfig(Section):
    type: (
        Literal["dataset_file", "jsonl_dataset_file", "huggingface_dat_repo", "env_service", "data_generation"] | None
    ) = None
    dataset_file: DatasetFileConfig = DatasetFileConfig()
    huggingface_dat_repo: HuggingFaceConfig = HuggingFaceConfig()
    env_service: EnvServiceConfig = EnvServiceConfig()
    data_generation: DataGenerationConfig = DataGenerationConfig()

    @property
    def section(self) -> str | None:
        return "dataset_file" if self.type == "jsonl_dataset_file" else self.type

    def check(self, train_files: list[str]) -> None:
        if self.model_fields_set and "type" not in self.model_fields_set:
            section = min(self.model_fields_set)
            raise ConfigError(f"task_reader.{section} is set, but no reader is chosen. Add task_reader.type={section}.")
        if self.section is None:
            return
        if train_files:
            raise ConfigError(
                f"Both data.train_files and task_reader.type={self.type} name the training tasks. "
                "Add task_reader.type=null or 'data.train_files=[]'."
            )
        for key in REQUIRED.get(self.section, ()):
            if not getattr(getattr(self, self.section), key):
                raise ConfigError(f"task_reader.type={self.type} needs task_reader.{self.section}.{key}. Set it.")


def respell(flat: dict[str, Any], source: str) -> dict[str, Any]:
    """The settings with the section `jsonl_dataset_file` renamed to `dataset_file`, for which it is an alias."""
    result: dict[str, Any] = {}
    for typed, value in flat.items():
        key = typed.replace("task_reader.jsonl_dataset_file.", "task_reader.dataset_file.")
        if key in result and result[key] != value:
            raise ConfigError(f"{source}: {key} has another value under jsonl_dataset_file. Remove one of the two.")
        result[key] = value
    return result
