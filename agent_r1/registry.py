"""Finding users' code: by a registered name, or by `module:object` or `file.py:object`."""

import importlib
import importlib.util
import sys
import sysconfig
import zlib
from collections.abc import Callable
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from agent_r1.entry_points import installed_under
from agent_r1.errors import ConfigError, install_advice, suggest
from agent_r1.recipe_path import BUILT_IN_RECIPES, extend_recipes_package

T = TypeVar("T")
SEPARATORS = ("->", ":")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(path: str | Path) -> bool:
    """Whether a source file belongs to a library, as opposed to being the user's own."""
    path = Path(path)
    return path.is_relative_to(STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def load_module(name: str) -> ModuleType:
    """Import a dotted module name or the path of a Python file."""
    try:
        return _load_module(name)
    except SystemExit as error:
        raise ConfigError(f"Importing {name} raised {error!r}. Put that under `if __name__ == '__main__':`.") from error


def _load_module(name: str) -> ModuleType:
    if name.endswith(".py"):
        return _load_file(Path(name).expanduser().resolve())
    if name in sys.modules:
        return sys.modules[name]
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"'{name}' is neither a module name nor the path of a .py file.")
    if name.startswith("recipes."):
        extend_recipes_package()
    try:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Cannot import '{name}': {error}. {_import_advice(name, error.name or '')}") from error


def _import_advice(name: str, missing: str) -> str:
    package, recipe, *_ = [*name.split("."), ""]
    if package == "recipes" and not missing.startswith("recipes") and (BUILT_IN_RECIPES / recipe).is_dir():
        return install_advice(recipe)
    return "Install it, or give the path of a .py file."


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"{path} does not exist. Give the path of a Python file.")
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        # As when the file is run: it may import its neighbours.
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            _execute(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _execute(module: ModuleType) -> None:
    """Execute a module from its source. Cached bytecode would miss a same-size edit within the same second."""
    path = str(module.__file__)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))  # noqa: S102


def run_again(module: ModuleType) -> None:
    """Execute an edited module again, letting what it registers replace its earlier entries."""
    Registry.may_replace = True
    try:
        _execute(module)
    finally:
        Registry.may_replace = False


def _parts(reference: str) -> tuple[str, str]:
    module_name, _, name = reference.rpartition(next((mark for mark in SEPARATORS if mark in reference), "."))
    if not module_name:
        raise ConfigError(f"'{reference}' does not name an object. Write module:name or file.py:name.")
    return module_name, name


def module_of(reference: str) -> ModuleType:
    return load_module(_parts(reference)[0])


def load_object(reference: str) -> Any:
    module_name, name = _parts(reference)
    module = load_module(module_name)
    if not hasattr(module, name):
        public = [candidate for candidate in vars(module) if not candidate.startswith("_")]
        raise ConfigError(f"{module_name} defines no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


class Registry(Generic[T]):
    """A table of named entries, such as flows or tools. With a `group`, that group's entry points count too."""

    may_replace = False

    def __init__(self, kind: str, group: str | None = None) -> None:
        self._kind = kind
        self._group = group
        self._entries: dict[str, T] = {}

    def names(self) -> list[str]:
        return sorted({*self._entries, *self._installed()})

    def __contains__(self, name: str) -> bool:
        """Whether the name is registered. An entry point counts only once it has been loaded."""
        return name in self._entries

    def _installed(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in installed_under(self._group)} if self._group else {}

    def add(self, name: str, entry: T) -> None:
        if name in self._entries and not self.may_replace:
            raise ConfigError(f"The {self._kind} '{name}' is already registered. Choose another name.")
        self._entries[name] = entry

    def register(self, name: str) -> Callable[[Any], Any]:
        def decorate(entry: Any) -> Any:
            self.add(name, entry)
            return entry

        return decorate

    def get(self, name: str) -> T:
        if name not in self._entries and (point := self._installed().get(name)):
            try:
                self._entries.setdefault(name, point.load())
            except (ImportError, AttributeError) as error:
                raise ConfigError(f"Cannot load the {self._kind} '{name}' from {point.value}: {error}") from error
        if name not in self._entries:
            raise ConfigError(
                f"Unknown {self._kind} '{name}'. {suggest(name, self.names())} "
                "To use your own, list the file that registers it under `imports`."
            )
        return self._entries[name]

    def resolve(self, name: str) -> T:
        """The entry of that name, or the object that a `module:object` reference points to."""
        return load_object(name) if any(mark in name for mark in SEPARATORS) else self.get(name)
