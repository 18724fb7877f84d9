"""Data sets as the command line names them: a recipe, a file, a folder or a repository."""

import ast
from dataclasses import dataclass
from pathlib import Path

from agent_r1.config.load import quoted
from agent_r1.config.recipe import installed_recipes
from agent_r1.data.cache import cache_folder
from agent_r1.data.huggingface import folder_listing, is_repository_name
from agent_r1.data.release import default_data_dir
from agent_r1.data.splits import USUAL_SUBSETS, data_files, subsets_by_name, usual_validation_split
from agent_r1.errors import DataError, suggest


def dataset_overrides(dataset: str) -> list[str]:
    """The overrides that make a run read this data set. A lone file is both its splits, so none of it is held out."""
    recipes = installed_recipes()
    if dataset in recipes:
        return [f"recipe={dataset}"]
    path = Path(dataset).expanduser()
    no_files = ["data.train_files=[]", "data.val_files=[]"]
    if path.is_file():
        keys = [f"task_reader.dataset_file.{split}.file_path" for split in ("training", "validation")]
        return [*no_files, "task_reader.type=dataset_file", *(f"{key}={quoted(str(path.absolute()))}" for key in keys)]
    if dataset and (path.is_dir() or is_repository_name(dataset)):
        place = str(path.absolute()) if path.is_dir() else dataset
        reader = "huggingface_dat_repo"
        return [*no_files, f"task_reader.type={reader}", f"task_reader.{reader}.dataset_path={quoted(place)}"]
    raise DataError(
        f"'{dataset}' is no file, folder or Hugging Face repository (owner/name), and no recipe. "
        + suggest(dataset, recipes)
    )


@dataclass(frozen=True)
class RecipeData:
    """A recipe's data set, which is whatever its data_preprocess/process_<name>.py prepares."""

    name: str
    script: Path
    data_dir: Path | None
    """The recipe's default `recipe.data_dir`, or None if it has no such setting."""

    @property
    def folder(self) -> Path:
        return self.data_dir or cache_folder("datasets") / self.name

    @property
    def pulled_files(self) -> list[Path]:
        if self.data_dir:
            # Not a full listing: games or a corpus may lie below.
            return sorted([*self.folder.glob("[!.]*.parquet"), *self.folder.glob("[!.]*/[!.]*.parquet")])
        return [path for paths in prepared_files(self.folder).values() for path in paths]

    def overrides_for(self, folder: Path) -> list[str]:
        """The overrides that make a run use the data that was pulled to this folder."""
        if self.data_dir:
            return [] if folder == self.data_dir else [f"recipe.data_dir={quoted(str(folder))}"]
        files = prepared_files(folder)
        if not files:
            raise DataError(
                f"{self.script} left no task file in {folder}. It should write train.parquet and test.parquet."
            )
        return [f"{key}=[{','.join(quoted(str(path)) for path in paths)}]" for key, paths in files.items()]

    @property
    def summary(self) -> str:
        """The first line of the script's docstring. It is not imported, as the recipe's extra may be missing."""
        if not self.script.is_file():
            return "Nothing to pull."
        return (ast.get_docstring(ast.parse(self.script.read_bytes())) or "").partition("\n")[0]


def recipe_data() -> dict[str, RecipeData]:
    return {
        name: RecipeData(name, base.parent / "data_preprocess" / f"process_{name}.py", default_data_dir(base))
        for name, base in sorted(installed_recipes().items())
    }


def prepared_files(folder: Path) -> dict[str, list[Path]]:
    """The values of data.train_files and data.val_files, as far as the folder holds them."""
    subsets = subsets_by_name(data_files(folder_listing(folder)))
    splits = next((subsets[name] for name in [*USUAL_SUBSETS, *subsets] if name in subsets), {})
    keys = {"data.train_files": "train", "data.val_files": usual_validation_split(splits)}
    return {key: [folder / name for name in splits[split]] for key, split in keys.items() if split in splits}
