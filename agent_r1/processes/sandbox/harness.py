"""The two programs of `run_tests`, each in a sandbox of its own. It uses only the standard library.

The solution's program holds the model's code, and answers calls. The judge's holds the tests, and trusts no answer:
it reads plain values, which it compares itself. Any other object stays with the solution, and equals nothing else.
"""

import builtins
import io
import json
import operator
import os
import sys
from collections import deque

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CHANNEL = 3
MAX_MESSAGE_BYTES = 2**26
COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
OF_LIBRARIES = {"decimal": "Decimal", "fractions": "Fraction", "datetime": "date datetime time"}
"""The further types whose values are plain. They travel as text."""
OPERATIONS = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    **{name: getattr(builtins, name) for name in ("getattr", "setattr", "bool", "len", "iter", "next", "str")},
    **{name: getattr(operator, name) for name in ("getitem", "setitem")},
}
"""What a test may ask of an object. None of these hands it an expected value to compare with."""


def encode(value: "Any", other: "Callable[[Any], Any]") -> "Any":
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, dict):
        return ["dict", *([encode(key, other), encode(each, other)] for key, each in value.items())]
    if name := next((name for name, kind in COLLECTIONS.items() if isinstance(value, kind)), None):
        return [name, *(encode(each, other) for each in value)]
    if type(value).__name__ in OF_LIBRARIES.get(type(value).__module__, "").split():
        return [type(value).__module__, type(value).__name__, str(value)]
    return other(value)


def decode(data: "Any", other: "Callable[[Any], Any]") -> "Any":
    match data:
        case None | bool() | float() | str():
            return data
        case ["int", digits]:
            return int(digits, 16)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["range", *bounds]:
            return range(*bounds)
        case ["dict", *pairs]:
            return {decode(key, other): decode(each, other) for key, each in pairs}
        case [name, *members] if name in COLLECTIONS:
            return COLLECTIONS[name](decode(each, other) for each in members)
        case [module, name, str(text)] if name in OF_LIBRARIES.get(module, "").split():
            kind = getattr(__import__(module), name)
            return getattr(kind, "fromisoformat", kind)(text)
    return other(data)


def _tell(message: "Any") -> None:
    with open(CHANNEL, "w", closefd=False) as file:
        file.write(json.dumps(message) + "\n")


def _incoming() -> "io.BufferedReader":
    return open(CHANNEL, "rb", closefd=False)


def solution(code: str) -> None:
    objects: dict[int, Any] = {}

    def kept(value: "Any") -> "Any":
        objects[id(value)] = value
        return ["object", id(value)]

    def found(data: "Any") -> "Any":
        return objects[data[1]] if data[0] == "object" else getattr(builtins, data[1])

    def load(names: "list[str]") -> "Any":
        module = sys.modules["solution"] = type(sys)("solution")
        exec(compile(code, "solution.py", "exec"), vars(module))  # noqa: S102
        if missing := [name for name in names if name not in vars(module)]:
            raise NameError(f"the code does not define {missing[0]}")
        return [vars(module)[name] for name in names]

    for line in _incoming():
        operation, *arguments = decode(json.loads(line), found)
        try:
            result = (load if operation == "load" else OPERATIONS[operation])(*arguments)
            changed = arguments[1] if operation == "call" and result is None else ()
            _tell(encode(["returned", result, changed], kept))
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            _tell(encode(["raised", kind.__name__, str(error)[:300]], kept))


class Stopped(BaseException):
    """The solution's program has ended, or has said what makes no sense."""


class Judge:
    def __init__(self) -> None:
        self._incoming, self._objects = _incoming(), dict[int, Remote]()
        self.has_stopped = False
        self.fault: str | None = None
        """What is wrong with the tests themselves."""

    def ask(self, operation: str, *arguments: "Any") -> "Any":
        request = encode([operation, *arguments], self._named)
        try:
            _tell(request)
            ending, first, second = decode(json.loads(self._incoming.readline(MAX_MESSAGE_BYTES)), self._remote)
            if ending == "returned":
                # A function that returns nothing works in place. Any other could change what a test expects.
                if operation == "call" and first is None:
                    _take_over(arguments[1], second)
                return first
            kind = vars(builtins)[first]
            # A StopIteration would end a test's loop early, as if all of it had passed.
            is_usable = isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, ExceptionGroup)
            kind = kind if is_usable and (kind is not StopIteration or operation == "next") else RuntimeError
            error = UnicodeError(str(second)) if issubclass(kind, UnicodeError) else kind(str(second))
        except Exception:
            self.has_stopped = True
            raise Stopped from None
        error.is_the_solutions = True  # type: ignore[union-attr]
        raise error

    def _remote(self, data: "Any") -> "Remote":
        return self._objects.setdefault(operator.index(data[1]), Remote(self, data[1]))

    def _named(self, value: "Any") -> "Any":
        if isinstance(value, Remote):
            return ["object", value._number]
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return ["builtin", name]
        self.fault = f"a test passes a {type(value).__name__} to the code, which takes only plain values"
        raise Stopped

    def failure_of(self, namespace: "dict[str, Any]", sources: "list[str]") -> "str | None":
        """Run a test, and return why it failed."""
        try:
            for source in sources:
                exec(source, namespace)  # noqa: S102
        except (Exception, Stopped, SystemExit) as error:
            if isinstance(error, NameError | ImportError) and not hasattr(error, "is_the_solutions"):
                self.fault = f"a test raises {error!r}"
            if not self.has_stopped:
                return f"{type(error).__name__}: {error}".removesuffix(": ")[:400]
        return "The code stopped without an answer" if self.has_stopped else None


def _take_over(given: "Any", changed: "Any") -> None:
    for own, new in zip(given, changed, strict=True):
        if isinstance(own, list | dict | set) and isinstance(own, type(new)):
            own.clear()
            (own.extend if isinstance(own, list) else own.update)(new)


class Remote:
    """An object of the solution's."""

    _judge: Judge
    _number: int

    def __init__(self, judge: Judge, number: int) -> None:
        vars(self).update(_judge=judge, _number=number)

    def __call__(self, *args: "Any", **kwargs: "Any") -> "Any":
        return self._judge.ask("call", self, args, kwargs)

    def __getattr__(self, name: str) -> "Any":
        # Libraries look for hooks such as __array_ufunc__, to which they would hand the expected value.
        if name.startswith("__"):
            raise AttributeError(name)
        return self._judge.ask("getattr", self, name)


def _forwarded(operation: str) -> "Callable[..., Any]":
    return lambda self, *arguments: self._judge.ask(operation, self, *arguments)


for _operation in OPERATIONS.keys() - {"call", "getattr"}:
    setattr(Remote, f"__{_operation}__", _forwarded(_operation))


def judge(names: "list[str]", modules: "list[str]", tests: "list[list[str]]") -> None:
    own, loaded = Judge(), {name: __import__(name) for name in modules}
    with open(os.dup(1), "w") as verdict:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        loading = {"load": lambda: loaded.update(zip(names, own.ask("load", names), strict=True))}
        failure = own.failure_of(loading, ["load()"])
        failures = [failure or own.failure_of(dict(loaded), sources) for sources in tests]
        json.dump({"failures": failures, "fault": own.fault}, verdict)


if __name__ == "__main__":
    _order = json.load(sys.stdin)
    (solution if "code" in _order else judge)(**_order)
