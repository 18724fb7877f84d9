"""Scoring a model's code by tests that it can neither see nor influence."""

import ast
import builtins
import json
import random
import re
import socket
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_r1.errors import RunError
from agent_r1.processes.concurrency import in_thread
from agent_r1.processes.sandbox import harness
from agent_r1.processes.sandbox.guest import WALL_FACTOR
from agent_r1.processes.sandbox.sandbox import Files, Sandbox, SandboxResult

Tests = str | Sequence[str] | Sequence[Mapping[str, str]]
HARNESS = [sys.executable, "-c", Path(harness.__file__).read_text(encoding="utf-8")]
FENCE = re.compile(r"[ \t]*(`{3,})[ \t]*([^`\s]*)[^`]*")


@dataclass(frozen=True)
class Verdict:
    """What `run_tests` found."""

    failures: list[str | None]
    """For each test, why it failed, or None if it passed."""

    @property
    def passed(self) -> bool:
        """Whether every test passed."""
        return not any(self.failures)


def last_code_block(reply: str) -> str | None:
    """The content of the reply's last Markdown code block, or None if it has none that is closed."""
    found, fence, lines = None, "", list[str]()
    for line in reply.replace("\r\n", "\n").split("\n"):
        mark = FENCE.fullmatch(line) if len(line) < 200 else None
        if not fence and mark:
            fence, lines = mark[1], []
        elif fence and mark and mark[1].startswith(fence) and not mark[2]:
            found, fence = textwrap.dedent("\n".join(lines)), ""
        elif fence:
            lines.append(line)
    return found


def run_tests(
    code: str,
    tests: Tests,
    *,
    names: str | Sequence[str] = (),
    setup: str = "",
    files: Files | None = None,
    **limits: Any,
) -> Verdict:
    """Run Python code in a sandbox, and judge it outside that sandbox by the plain values that it returns.

    A test is an assert, a text that defines `check(candidate)`, or `{"input": ..., "output": ...}` for a program.
    `names` lists what the tests take from the code, by default the one name that they use and do not define. `setup`
    runs before each test. `files` and `limits` are those of `Sandbox`. Tests that cannot work raise ValueError.
    """
    cases: Sequence[Any] = [tests] if isinstance(tests, str) else tests
    if len(cases) and all(isinstance(each, Mapping) for each in cases):
        return _run_program(code, cases, files, limits)
    wanted, modules, sources = plan_tests(cases, names, setup)
    # Code that counts its calls must not know which test comes next.
    order = random.Random(code.encode(errors="replace")).sample(range(len(sources)), len(sources))
    plan = {"names": wanted, "modules": modules, "tests": [sources[place] for place in order]}
    failures = dict(zip(order, _judged(code, plan, files, limits), strict=True))
    return Verdict([failures[place] for place in range(len(sources))])


def plan_tests(
    tests: Sequence[str], names: str | Sequence[str] = (), setup: str = ""
) -> tuple[list[str], list[str], list[list[str]]]:
    """The names that tests take from the code, the modules that they use unimported, and each one's statements."""
    if not len(tests) or not all(isinstance(each, str) and each.strip() for each in tests):
        raise ValueError(f"the tests must be asserts, a check function, or inputs and outputs, not {tests!r:.60}.")
    try:
        trees = [ast.parse(each) for each in tests]
        free = {name for each in tests for name in _undefined(f"{setup}\n{each}")} - set(vars(builtins))
    except SyntaxError as error:
        raise ValueError(f"a test or its setup is not Python ({error.msg}): {(error.text or '')[:80]!r}.") from None
    nodes = [node for tree in (ast.parse(setup), *trees) for node in ast.walk(tree)]
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    wanted = [names] if isinstance(names, str) else list(names)
    modules = (free & owners & sys.stdlib_module_names) - set(wanted)
    if not wanted and len(wanted := sorted(free - modules)) != 1:
        raise ValueError(f"say in `names` what the code must define. The tests use: {', '.join(wanted) or 'nothing'}.")
    if unknown := sorted(free - modules - set(wanted)):
        raise ValueError(f"the tests use {unknown[0]}. Define or import it in their setup, or add it to `names`.")
    sources = []
    for test, tree in zip(tests, trees, strict=True):
        defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        calls = [f"check({wanted[0]})"] if "check" in defined and "check" not in _called(tree) else []
        if not calls and not _called(tree):
            raise ValueError(f"the test {test!r:.60} calls nothing. Write an assert, or name its function `check`.")
        if "assert" not in test and "raise" not in test:
            raise ValueError(f"the test {test!r:.60} asserts nothing. Write it as `assert f(1) == 2`.")
        sources.append([setup, test, *calls])
    return wanted, sorted(modules), sources


def _undefined(source: str) -> set[str]:
    def symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
        yield from table.get_symbols()
        for child in table.get_children():
            yield from symbols(child)

    top = symtable.symtable(source, "test", "exec")
    defined = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    return {each.get_name() for each in symbols(top) if each.is_global() and each.is_referenced()} - defined


def _called(tree: ast.Module) -> set[str]:
    """What a test calls or asserts on at once, outside the functions and classes that it defines."""
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    running = [node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call | ast.Assert)]
    return {ast.unparse(node.func) if isinstance(node, ast.Call) else "assert" for node in running}


def _judged(code: str, plan: dict[str, Any], files: Files | None, limits: dict[str, Any]) -> list[str | None]:
    left, right = socket.socketpair()
    with left, right, Sandbox(files, **limits) as solution:
        own = solution.limits
        # The judge waits for the code, however busy the machine is.
        with Sandbox(seconds=min(86_400, WALL_FACTOR * own.seconds), memory_mb=max(own.memory_mb, 1024)) as judge:
            judging = in_thread(lambda: _run_harness(judge, plan, left))
            ran = _run_harness(solution, {"code": code}, right)
            # A judge that could not start has ended by now, and is no failure of the code's.
            if ran.limit and not judging.done():
                return [ran.problem] * len(plan["tests"])
            said = judging.result()
    if ran.limit or said.limit:
        return [(ran if ran.limit else said).problem] * len(plan["tests"])
    if said.status:
        raise RunError(f"The tests' own process failed: {said.observation(500)}")
    verdict = json.loads(said.stdout)
    if verdict["fault"]:
        raise ValueError(f"{verdict['fault']}. Correct the tests.")
    return verdict["failures"]


def _run_harness(sandbox: Sandbox, order: dict[str, Any], channel: socket.socket) -> SandboxResult:
    with channel:
        return sandbox._run(HARNESS, json.dumps(order), {}, [channel])


def _run_program(code: str, cases: Sequence[Mapping[str, str]], files: Files | None, limits: dict[str, Any]) -> Verdict:
    if odd := [each for each in cases if not all(isinstance(each.get(key), str) for key in ("input", "output"))]:
        raise ValueError(f"a test of a program needs the texts `input` and `output`, but is {odd[0]!r:.60}.")
    failures: list[str | None] = []
    for case in cases:
        # Each in a new sandbox, so that none can tell how many came before it.
        with Sandbox({**(files or {}), "solution.py": code}, **limits) as sandbox:
            result = sandbox.run([sys.executable, "solution.py"], case["input"])
        failures.append(result.problem or (None if _lines(result.stdout) == _lines(case["output"]) else "Wrong output"))
        if result.limit:
            return Verdict(failures + [result.problem] * (len(cases) - len(failures)))
    return Verdict(failures)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]
