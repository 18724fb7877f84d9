"""The files of a split in a Hugging Face repository, or in a folder laid out like one."""

import re
from dataclasses import dataclass
from pathlib import Path

from agent_r1.config.task_reader import HuggingFaceConfig
from agent_r1.data import download
from agent_r1.data.splits import (
    USUAL_SUBSETS,
    Splits,
    data_files,
    subsets_by_name,
    subsets_in_card,
    usual_validation_split,
)
from agent_r1.data.tables import READERS, table_suffix
from agent_r1.errors import DataError, Notify, suggest

KEY = "task_reader.huggingface_dat_repo"
CARD = "README.md"


def is_repository_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and table_suffix(Path(text)) not in READERS


def training_files(config: HuggingFaceConfig, notify: Notify) -> list[Path]:
    dataset = _open(config, notify)
    splits = dataset.splits()
    if config.training_split not in splits:
        raise DataError(
            f"{config.dataset_path} has no split '{config.training_split}' ({KEY}.training_split). "
            + suggest(config.training_split, splits)
        )
    return dataset.fetch(splits[config.training_split])


def validation_files(config: HuggingFaceConfig, notify: Notify) -> list[Path]:
    dataset = _open(config, notify)
    splits = dataset.splits()
    split = config.validation_split or usual_validation_split(splits.keys() - {config.training_split})
    if split in splits:
        return dataset.fetch(splits[split])
    if split:
        notify(f"{config.dataset_path} has no split '{split}', only: {', '.join(splits)}.")
    return []


@dataclass(frozen=True)
class _Dataset:
    config: HuggingFaceConfig
    sizes: dict[str, int]
    folder: Path | None
    """The local folder with the files, or None if they have to be downloaded."""

    def splits(self) -> Splits:
        config, files = self.config, data_files(self.sizes)
        if not files:
            raise DataError(
                f"{config.dataset_path} holds no file that ends in {', '.join(READERS)}. Export it as one of these."
            )
        subsets = subsets_in_card(self.fetch([CARD])[0], files) if CARD in self.sizes else {}
        wanted = [split for split in (config.training_split, config.validation_split) if split]
        subsets = subsets or subsets_by_name(files, wanted)
        usual = [*subsets] if len(subsets) == 1 else [name for name in USUAL_SUBSETS if name in subsets]
        name = config.dataset_name or next(iter(usual), None)
        if name not in subsets:
            problem = f"has no subset '{name}'" if name else "has several subsets"
            raise DataError(f"{config.dataset_path} {problem}. Set {KEY}.dataset_name. {suggest(name or '', subsets)}")
        return subsets[name]

    def fetch(self, names: list[str]) -> list[Path]:
        gigabytes = sum(self.sizes[name] for name in names) / 1e9
        if gigabytes > self.config.max_gb:
            raise DataError(
                f"{self.config.dataset_path}: the split with {names[0]} has {gigabytes:.3g} GB, and is read into "
                f"memory whole. Choose a smaller one, or raise {KEY}.max_gb ({self.config.max_gb:g})."
            )
        folder = self.folder or download.download_named_files(str(self.config.dataset_path), names)
        return [folder / name for name in names]


def _open(config: HuggingFaceConfig, notify: Notify) -> _Dataset:
    name = str(config.dataset_path)
    if (folder := Path(name).expanduser()).is_dir():
        return _Dataset(config, folder_listing(folder), folder)
    if not is_repository_name(name):
        raise DataError(
            f"{KEY}.dataset_path: {name} is neither a folder nor a repository (owner/name). "
            "For one file, use task_reader.type=dataset_file."
        )
    try:
        return _Dataset(config, download.list_dataset_files(name), None)
    except DataError:
        if (copy := download.cached_copy(name)) is None:
            raise
        notify(f"Hugging Face does not give {name} now, so the files downloaded earlier are used.")
        return _Dataset(config, folder_listing(copy), copy)


def folder_listing(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
