"""Fingerprints of a user's modules and of those that they import, which comments and layout do not change."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from agent_r1.data.digests import digest
from agent_r1.registry import is_installed, run_again

MAX_FILES = 500
"""The most files to fingerprint. Past these, the imports have reached a large library installed from its source."""
PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class _Module:
    name: str
    source: bytes
    digest: str
    imports: list[str]


_READ: dict[Path, _Module] = {}
"""The user's modules as they were when a run of this process last used them. Each comes after those it imports."""


def module_fingerprints(roots: Iterable[ModuleType]) -> dict[str, str]:
    """The fingerprints, by file, of these modules and of the user's modules that they import.

    A root's own package counts as the user's wherever it is installed.
    """
    found: dict[Path, _Module] = {}

    def visit(name: str, path: Path, package: str) -> None:
        is_own = not path.is_relative_to(PACKAGE) and (not is_installed(path) or name.partition(".")[0] == package)
        if path in found or len(found) >= MAX_FILES or path.suffix != ".py" or not is_own or not path.is_file():
            return
        module = found[path] = _read(name, path)
        for imported in module.imports:
            for each, file in _files_of(imported, package):
                visit(each, file, package)
        _READ.pop(path, None)
        _READ[path] = module

    for root in roots:
        if file := getattr(root, "__file__", None):
            visit(root.__name__, Path(file), root.__name__.partition(".")[0])
    return {str(path): module.digest for path, module in found.items()}


def reload_edited_modules() -> None:
    """Reload the user's modules that were edited since an earlier run of this process, and those that import them."""
    reloaded: set[str] = set()
    for path, module in list(_READ.items()):
        loaded = sys.modules.get(module.name)
        if getattr(loaded, "__file__", None) != str(path) or not path.is_file():
            del _READ[path]
        elif loaded and (path.read_bytes() != module.source or reloaded.intersection(module.imports)):
            run_again(loaded)
            reloaded.add(module.name)
            _READ[path] = _read(module.name, path)


def _read(name: str, path: Path) -> _Module:
    source = path.read_bytes()
    if (known := _READ.get(path)) and (known.name, known.source) == (name, source):
        return known
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return _Module(name, source, digest(source), [])
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    return _Module(name, source, digest(ast.unparse(tree)), list(dict.fromkeys(_imports(tree, package))))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _files_of(name: str, own_package: str) -> Iterator[tuple[str, Path]]:
    """The names and files of a module's packages and of the module, found without importing any."""
    parts, places = name.split("."), None
    for length in range(1, len(parts) + 1):
        current = ".".join(parts[:length])
        try:
            spec = getattr(sys.modules.get(current), "__spec__", None) or (
                importlib.util.find_spec(current) if places is None else PathFinder.find_spec(current, places)
            )
        except (ImportError, ValueError, KeyError):
            return
        if spec is None or (spec.has_location and is_installed(str(spec.origin)) and parts[0] != own_package):
            return
        if spec.has_location and current != "recipes":
            yield current, Path(str(spec.origin))
        if not (places := list(spec.submodule_search_locations or ())):
            return
