"""Keeping keys and passwords out of all that a run writes or shows."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

MASK = "***"
SECRET_NAME = re.compile(
    r"(?i)(api_?keys?|access_?(key|token)s?|secrets?|pass(wd|words?|phrase)|[._-](pwd|pass|auth|cookie|key|token)"
    r"|authorization|credentials?)$"
)
HARMLESS_NAME = re.compile(
    r"(?i)(answer|cache|column|group|id|input|label|output|primary|prompt|question|response|reward|sort|text)_key$"
    r"|(bos|eos|end|mask|pad|sep|special|start|stop|think|unk)_token$"
)
IN_TEXT = re.compile(
    r"(?i)://[^/\s:@$]*:([^/\s]+)@|(?:[?&;\s]|^)-{0,2}(?:[\w-]*[_-])?(?:api_?key|key|token|secret|password|pwd)=([^&;\s]+)"
    r"|\bBearer ([\w.~+/=-]{8,})"
)
VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
INTERPOLATION = re.compile(r"\$\{[^,}]*\}")
"""Without a default, which would be the secret itself."""
SHORTEST = 4
"""Shorter ones are hidden in settings, but would garble other text."""
LONG_ENOUGH_TO_BE_ONE = 12


def without_secrets(flat: Mapping[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """Those that are `known` are also hidden where another setting has copied them."""
    copied = [text for text in known if len(text) >= LONG_ENOUGH_TO_BE_ONE]
    return {key: _masked(key, hide(value, copied) if isinstance(value, str) else value) for key, value in flat.items()}


def _masked(key: str, value: Any, found: set[str] | None = None) -> Any:
    """`found` collects what was hidden."""
    found = set() if found is None else found
    if isinstance(value, Mapping):
        return {name: _masked(key if _is_secret(key) else f".{name}", each, found) for name, each in value.items()}
    if isinstance(value, list):
        # In a list of arguments, an option names the value that follows it.
        options = [each if str(each).startswith("--") else "" for each in ["", *value]]
        return [_masked(option or key, each, found) for option, each in zip(options, value, strict=False)]
    if not value or isinstance(value, bool):
        return value
    if _is_secret(key) and not INTERPOLATION.search(str(value)):
        found.add(str(value))
        return MASK
    if not isinstance(value, str):
        return value

    def mask(match: re.Match[str]) -> str:
        secret = match[match.lastindex or 0]
        found.add(secret)
        return match[0] if "${" in secret else MASK.join(match[0].rsplit(secret, 1))

    return IN_TEXT.sub(mask, value)


def _is_secret(key: str) -> bool:
    name = key.replace("-", "_")
    return bool(SECRET_NAME.search(name)) and not HARMLESS_NAME.search(name)


def secrets_in(typed: Mapping[str, Any], resolved: Mapping[str, Any]) -> set[str]:
    """The texts to hide, from settings before and after ${...} is resolved."""
    found: set[str] = set()
    for key, value in resolved.items():
        _masked(key, value, found)
        found.update(_secret_variables(key, typed.get(key)))
    return {text for text in found if len(text) >= SHORTEST}


def _secret_variables(key: str, typed: Any) -> Iterator[str]:
    """By the name of the setting or of the variable, or else by the looks of the value."""
    for name in VARIABLE.findall(str(typed)):
        value = os.environ.get(name, "")
        is_opaque = len(value) >= LONG_ENOUGH_TO_BE_ONE and re.fullmatch(r"(?=.*\d)[\w+=-]+", value)
        if _is_secret(key) or _is_secret(f".{name}") or is_opaque:
            yield value


def hide(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def lost_secrets(flat: Mapping[str, Any]) -> list[str]:
    """The keys that a run's config.yaml holds only in part."""
    found: dict[str, set[str]] = {key: set() for key in flat}
    for key, value in flat.items():
        _masked(key, value, found[key])
    return [key for key, hidden in found.items() if MASK in hidden]
