"""`agent.isolation=auto`: code runs in workers for as long as that gives what it would give in the trainer.

The trainer's values go to the workers. Nothing comes back, so a call that changes a shared variable stops the run.
`SharedObjects` is the trainer's side of that, and `Copies` a worker's.
"""

import itertools
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agent_r1.errors import FatalError
from agent_r1.processes.workers.references import package_of, unwrapped
from agent_r1.processes.workers.state import Key, State
from agent_r1.processes.workers.wire import SETTINGS, NotPicklable, dumps, is_picklable

COPIES_KEPT = 64
USE_THREADS = f"Set {SETTINGS}.isolation=thread to run your code in the trainer's own process"


class NotIsolable(FatalError):
    """Raised where the user's code would give other results in a worker than in the trainer."""


def keeps_state(problem: str) -> NotIsolable:
    return NotIsolable(
        f"{problem}. Each worker process has a copy of its own, so the results could be wrong. {USE_THREADS}, where "
        "all calls share it. If it is only a cache, set agent.isolation=process."
    )


def cannot_be_sent(what: str, cause: object) -> NotIsolable:
    return NotIsolable(f"Cannot pass {what} between processes: {cause}. {USE_THREADS}, or create it where it is used.")


@dataclass
class _Sent:
    number: int
    label: str
    state: State
    pickled: bytes
    is_current: bool = True
    """Whether this batch has used it."""


class SharedObjects:
    """The trainer's record of the objects that workers share, which may change only between batches.

    Each is pickled once for as long as it stays the same.
    """

    def __init__(self, checks_every_call: bool) -> None:
        self.checks_every_call = checks_every_call
        self.failure: NotIsolable | None = None
        """The first isolation error. It is kept, since a flow may catch it."""
        self.offers: dict[str, Callable[..., Any]] = {"object": self._object, "values": self._values}
        self._by_id: dict[int, _Sent] = {}
        self._by_number: dict[int, _Sent] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._handed: dict[int, tuple[Any, bool]] = {}
        self._handed_before: dict[int, tuple[Any, bool]] = {}

    def numbers(self, label: str, code: Sequence[Any], data: Mapping[str, Any]) -> dict[int, int]:
        """For the id of each object, the number by which workers know it in its present state."""
        roots = [(_name_of(each), each, package_of(each)) for each in code]
        roots += [(name, each, "") for name, each in data.items()]
        with self._lock:
            return {id(root): self._current(label, name, root, package).number for name, root, package in roots}

    def _current(self, label: str, name: str, root: Any, package: str) -> _Sent:
        sent = self._by_id.get(id(root))
        if sent and sent.is_current:
            self._check(sent, self.checks_every_call)
        elif not sent or sent.state.changed(thoroughly=True):
            state = State(name, root, package)
            sent = self._by_id[id(root)] = _Sent(next(self._numbers), label, state, _pickled(label, state))
            self._by_number[sent.number] = sent
        sent.is_current = True
        return sent

    def _check(self, sent: _Sent, thoroughly: bool) -> None:
        if name := sent.state.changed(thoroughly):
            raise keeps_state(f"`{name}`, which {sent.label} uses, changed in the trainer during a batch")

    def end_batch(self, checked: bool) -> None:
        with self._lock:
            used = {key: sent for key, sent in self._by_id.items() if sent.is_current}
            self._by_id, self._by_number = used, {sent.number: sent for sent in used.values()}
            self._handed, self._handed_before = {}, self._handed
            for sent in used.values():
                sent.is_current = False
            for sent in used.values():
                if checked and not sent.state.is_checked:
                    self._check(sent, thoroughly=True)

    def hand_over(self, values: Sequence[Any]) -> None:
        """Note what one episode's environment is given."""
        with self._lock:
            for key, value in {id(value): value for value in values}.items():
                self._handed[key] = value, key in self._handed or key in self._handed_before

    def is_shared(self, value: Any) -> bool:
        """Whether several episodes have been given this object."""
        return self._handed.get(id(value), (None, False))[1]

    def _object(self, number: int) -> tuple[Any, ...]:
        sent = self._by_number[number]
        digests = {key: each.digest for key, each in sent.state.variables.items() if not key.is_copied}
        return sent.state.name, sent.state.package, sent.pickled, digests

    def _values(self, number: int, keys: list[Key]) -> bytes:
        sent = self._by_number[number]
        homes = dict.fromkeys(home for key in keys if (home := sent.state.variables[key].home))
        try:
            return dumps([(owner, name, vars(owner)[name]) for owner, name in homes if name in vars(owner)], "it")
        except NotPicklable:
            return pickle.dumps([])


def _name_of(code: Any) -> str:
    inner = code if hasattr(code, "__qualname__") else unwrapped(code)
    return getattr(inner, "__name__", type(inner).__name__)


def _pickled(label: str, state: State) -> bytes:
    try:
        return dumps(state.root, label)
    except NotPicklable as error:
        copied = [(key.name, each.value) for key, each in state.variables.items() if key.is_copied]
        # The last is the innermost.
        name = next((name for name, value in reversed(copied) if not is_picklable(value)), state.name)
        raise cannot_be_sent(f"`{name}`, which {label} uses,", error.cause) from None


class Copies:
    """A worker's copies of the shared objects, with the state that each must keep."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask
        self._copies: dict[int, State] = {}
        self._built: list[State] = []
        self._in_use: list[State] = []
        self._unchecked: dict[State, str] = {}

    @property
    def are_checked(self) -> bool:
        return not self._unchecked

    def load(self, label: str, numbers: Sequence[int]) -> dict[int, Any]:
        """The shared objects of the next call, by number. Missing ones are fetched from the trainer."""
        states = {number: self._copies.get(number) or self._fetch(label, number) for number in numbers}
        others = [each for each in self._copies.items() if each[0] not in states]
        self._copies = dict(others[-COPIES_KEPT:]) | states
        self._in_use = list(states.values())
        return {number: state.root for number, state in states.items()}

    def _fetch(self, label: str, number: int) -> State:
        # New values must not cover up what an earlier call has changed.
        self.check_all()
        name, package, pickled, digests = self._ask("object", number)

        def differing(state: State) -> list[Key]:
            found = state.variables
            return [key for key, digest in digests.items() if key not in found or found[key].digest != digest]

        try:
            state = State(name, pickle.loads(pickled), package)
            if keys := differing(state):
                for owner, attribute, value in pickle.loads(self._ask("values", number, keys)):
                    setattr(owner, attribute, value)
                state = State(name, state.root, package)
                self._built = [State(each.name, each.root) for each in self._built]
        except Exception as error:
            raise cannot_be_sent(label, f"{type(error).__name__}: {error}") from error
        if keys := differing(state):
            if keys[0].name.endswith(".__code__"):
                raise NotIsolable(
                    f"The file of `{keys[0].name.removesuffix('.__code__')}`, which {label} uses, has changed since "
                    "the trainer imported it, and a worker has imported the new one. Start the run again."
                )
            raise keeps_state(f"`{keys[0].name}`, which {label} uses, has a value that cannot be given to a worker")
        return state

    def watch(self, values: Mapping[str, Any]) -> None:
        """Check these arguments for changes after the call: in the trainer, the caller would see such changes."""
        self._in_use += [State(name, value) for name, value in values.items()]

    def keep(self, name: str, built: Any) -> None:
        """Check an object that this worker has built for all its calls for changes after each."""
        self._built.append(State(name, built))

    def check_call(self, label: str, thoroughly: bool) -> None:
        self._check(dict.fromkeys([*self._in_use, *self._built], label), thoroughly)

    def check_all(self) -> None:
        self._check(self._unchecked, thoroughly=True)

    def _check(self, states: Mapping[State, str], thoroughly: bool) -> None:
        for state, label in list(states.items()):
            if name := state.changed(thoroughly):
                raise keeps_state(f"{label} changed `{name}`, which outlives the call")
            if state.is_checked:
                self._unchecked.pop(state, None)
            else:
                self._unchecked[state] = label


def surroundings() -> tuple[dict[str, str], str]:
    return dict(os.environ), os.getcwd()


def adopt_surroundings(variables: dict[str, str], folder: str) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    os.chdir(folder)
