"""Keeping keys and passwords out of all that a run writes or shows."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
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
PASSWORD_NAME = re.compile(r"(?i)(pass(wd|words?|phrase)?|pwd|secrets?)$")
"""The names under which even a number is a secret, unlike in penalty_per_token=0.5."""
IN_TEXT = re.compile(
    r"(?i)://[^/\s:@$]*:([^/\s]+)@|(?:[?&;\s]|^)-{0,2}(?:[\w-]*[_-])?(?:api_?key|key|token|secret|password|pwd)=([^&;\s]+)"
    r"|\bBearer ([\w.~+/=-]{8,})"
)
VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
NUMBER = re.compile(r"-?\d{0,6}(\.\d*)?([eE]-?\d+)?")
INTERPOLATION = re.compile(r"\$\{[^,}]*\}")
"""The pattern of a ${...} without a default, which would be the secret itself."""
SHORTEST = 4
"""The length of the shortest secret that is hidden outside settings. Shorter ones would garble other text."""
SHORTEST_VARIABLE = 8
LONG_ENOUGH_TO_BE_ONE = 12


def without_secrets(flat: Mapping[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """The settings with secrets masked. The `known` ones are also masked where another setting has copied them."""
    copied = [text for text in known if len(text) >= LONG_ENOUGH_TO_BE_ONE]
    return {
        key: _masked(key, _replaced(value, copied) if isinstance(value, str) else value) for key, value in flat.items()
    }


def with_secrets_hashed(flat: Mapping[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """The settings with secrets hashed. What only looks like one may decide a result, so values must stay distinct."""
    masked = without_secrets(flat, known)
    return {key: value if masked[key] == value else _hashed(key, repr(value)) for key, value in flat.items()}


def is_hashed(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(rf"{re.escape(MASK)}[0-9a-f]{{6}}", value))


@cache
def _hashed(key: str, text: str) -> str:
    """A hash of the secret that is slow and short, so that it does not give a weak password away."""
    return MASK + hashlib.scrypt(text.encode(errors="replace"), salt=key.encode(), n=2**14, r=8, p=1, dklen=3).hex()


def _masked(key: str, value: Any, found: set[str] | None = None) -> Any:
    """The value with its secrets masked. `found` collects them."""
    found = set() if found is None else found
    if isinstance(value, Mapping):
        return {name: _masked(key if _is_secret(key) else f".{name}", each, found) for name, each in value.items()}
    if isinstance(value, list):
        # In a list of arguments, an option names the value that follows it.
        options = [each if str(each).startswith("--") else "" for each in ["", *value]]
        return [_masked(option or key, each, found) for option, each in zip(options, value, strict=False)]
    is_number = isinstance(value, int | float) or NUMBER.fullmatch(str(value))
    if not value or isinstance(value, bool) or (is_number and not PASSWORD_NAME.search(key)):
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
    """The secrets that a setting reads from the environment, judged by its name, the variable's, or the value."""
    for name in VARIABLE.findall(str(typed)):
        value = os.environ.get(name, "")
        if (_is_secret(key) and not NUMBER.fullmatch(value)) or _is_secret_variable(name, value) or _is_opaque(value):
            yield value


def _is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret. A path, as in $PWD or $SSH_KEY, or a number is none."""
    return _is_secret(f".{name}") and not value.startswith(("/", "~")) and not NUMBER.fullmatch(value)


def _is_opaque(text: str) -> bool:
    return len(text) >= LONG_ENOUGH_TO_BE_ONE and bool(re.fullmatch(r"(?=.*\d)[\w+=-]+", text))


def hide(text: str, secrets: Collection[str]) -> str:
    """An error's text without the settings' secrets, the environment's, or what a URL or a header shows to be one."""

    def mask(match: re.Match[str]) -> str:
        secret = match[match.lastindex or 0]
        # A traceback quotes code, such as sorted(rows, key=len).
        is_sure = match.lastindex != 2 or match[0][0] in "?&" or _is_opaque(secret.strip("'\",)"))
        return MASK.join(match[0].rsplit(secret, 1)) if is_sure and not secret.startswith(("{", "$")) else match[0]

    return IN_TEXT.sub(mask, hide_known(text, secrets))


def hide_known(text: str, secrets: Collection[str] = ()) -> str:
    """The text with these secrets masked, and those of the environment, which a user's code may read by itself."""
    return _replaced(text, [*secrets, *_of_environment(tuple(os.environ.items()))])


@lru_cache(maxsize=1)
def _of_environment(variables: tuple[tuple[str, str], ...]) -> list[str]:
    return [value for name, value in variables if len(value) >= SHORTEST_VARIABLE and _is_secret_variable(name, value)]


def _replaced(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


@contextmanager
def hidden_in_errors(secrets: Collection[str]) -> Iterator[None]:
    """Mask secrets in an error that leaves the block, and in its causes, which are printed with it."""
    try:
        yield
    except Exception as error:
        seen: set[int] = set()
        each: BaseException | None = error
        while each is not None and id(each) not in seen:
            seen.add(id(each))
            each.args = tuple(hide(part, secrets) if isinstance(part, str) else part for part in each.args)
            each = each.__cause__ or each.__context__
        raise


def lost_secrets(flat: Mapping[str, Any]) -> list[str]:
    """The keys whose secrets were masked in a run's config.yaml, and so must be given again."""
    found: dict[str, set[str]] = {key: set() for key in flat}
    for key, value in flat.items():
        _masked(key, value, found[key])
    return [key for key, hidden in found.items() if MASK in hidden]
