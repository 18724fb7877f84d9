"""Checking that a back end's libraries are installed, in versions that it works with."""

from collections.abc import Mapping
from importlib import metadata

from packaging.specifiers import SpecifierSet

from agent_r1.errors import ConfigError


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def require(versions: Mapping[str, str], who: str, advice: str) -> None:
    for package, wanted in versions.items():
        found = installed(package)
        if found is None or not SpecifierSet(wanted).contains(found, prereleases=True):
            raise ConfigError(f"{who} needs {package}{wanted}, but {found or 'none'} is installed. {advice}")
