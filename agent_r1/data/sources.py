"""Where the rows of a run come from: its task reader, its files or its recipe."""

from collections.abc import Sequence
from pathlib import Path

from agent_r1.config import runtime_objects
from agent_r1.config.schema import Config
from agent_r1.data import huggingface
from agent_r1.data.columns import known_name, with_known_names
from agent_r1.data.csv_rows import MissingHeader
from agent_r1.data.demonstrations import successes
from agent_r1.data.generation import generated_table
from agent_r1.data.layouts import CONVERSATION_COLUMNS, READER_COLUMNS, SEED, TEXT_COLUMNS, VERL_COLUMNS
from agent_r1.data.nested import decode_json_columns, from_numpy
from agent_r1.data.service_tasks import service_table
from agent_r1.data.tables import Located, Table, numbered, read_rows, table_suffix
from agent_r1.errors import ConfigError, DataError, Notify
from agent_r1.registry import load_object


def training_tables(config: Config, notify: Notify) -> list[Table]:
    reader = config.task_reader
    match reader.section:
        case "dataset_file":
            if not reader.dataset_file.training.file_path:
                raise ConfigError(f"There are no tasks. Set task_reader.{reader.type}.training.file_path.")
            return _file_tables(reader.dataset_file.training.file_path, config)
        case "huggingface_dat_repo":
            return _file_tables(huggingface.training_files(reader.huggingface_dat_repo, notify), config)
        case "env_service":
            table = service_table(reader.env_service.training_split, config)
            if not table.rows:
                raise DataError(f"{table.source} has no tasks. Check task_reader.env_service.training_split.")
            return [table]
        case "data_generation":
            return [generated_table(reader.data_generation, notify)]
    return _file_tables(config.data.train_files, config) or [recipe_table("train", config)]


def validation_tables(config: Config, notify: Notify) -> list[Table]:
    """The tables of validation rows. There are no rows where the source has no validation split."""
    reader = config.task_reader
    if config.data.val_files:
        return _file_tables(config.data.val_files, config)
    match reader.section:
        case "dataset_file":
            return _file_tables(reader.dataset_file.validation.file_path, config)
        case "huggingface_dat_repo":
            return _file_tables(huggingface.validation_files(reader.huggingface_dat_repo, notify), config)
        case "env_service" if reader.env_service.validation_split:
            return [service_table(reader.env_service.validation_split, config)]
    return []


def validates_on_recipe(config: Config, on_demonstrations: bool) -> bool:
    """Whether the run validates on its recipe's tasks: it trains on those, or imitates the user's demonstrations.

    A user's own tasks validate on some of their own.
    """
    data = config.data
    if data.val_files or config.task_reader.section:
        return False
    return not data.train_files or bool(config.imitates and on_demonstrations and data.default_rows)


def recipe_table(split: str, config: Config) -> Table:
    if config.data.default_rows is None:
        raise ConfigError(
            "There are no tasks. Choose a recipe (recipe=countdown), or set data.train_files or task_reader.type."
        )
    rows = load_object(config.data.default_rows)(split, config.recipe)
    return Table(split, split, list(numbered(map(from_numpy, rows))))


def _file_tables(files: Sequence[str | Path], config: Config) -> list[Table]:
    paths = [Path(file).expanduser() for file in files]
    names = [path.name for path in paths]
    return [
        Table(str(path), path.name if names.count(path.name) == 1 else f"{path.name}({n})", _read_tasks(path, config))
        for n, path in enumerate(paths, 1)
    ]


def _read_tasks(path: Path, config: Config) -> list[Located]:
    if config.imitates and (path / "run.json").is_file():
        return successes(path)
    if path.name.startswith(f"{runtime_objects.__name__}:"):
        return _given_rows(path.name)
    rows = _read_named(path, config)
    if table_suffix(path) in (".csv", ".tsv"):
        texts = {name for _, row in rows[:1] for name in row if known_name(name, TEXT_COLUMNS)}
        decode_json_columns([row for _, row in rows], texts)
    return rows


def _given_rows(reference: str) -> list[Located]:
    if (rows := getattr(runtime_objects, reference.partition(":")[2], None)) is None:
        raise DataError(
            "These tasks were given to train() and hold Python objects, so no file has them. Call train() with the "
            'same tasks and "trainer.val_only": True.'
        )
    known = (*VERL_COLUMNS, *READER_COLUMNS)
    return list(numbered(row if "prompt" in row else with_known_names(row, known) for row in rows))


def _read_named(path: Path, config: Config) -> list[Located]:
    raw_columns = config.data.raw_columns
    if config.imitates:
        return read_rows(path, [*raw_columns, *CONVERSATION_COLUMNS, *READER_COLUMNS, *VERL_COLUMNS])
    if not config.task_reader.type:
        try:
            # Beside a prompt, a row's other columns reach the flow under the names that the file gives them.
            return read_rows(path, [*raw_columns, *VERL_COLUMNS])
        except MissingHeader:
            if raw_columns:
                raise
    try:
        return read_rows(path, [*raw_columns, *READER_COLUMNS, *VERL_COLUMNS, *CONVERSATION_COLUMNS])
    except MissingHeader:
        return read_rows(path, [*raw_columns, *READER_COLUMNS, *VERL_COLUMNS, SEED])
