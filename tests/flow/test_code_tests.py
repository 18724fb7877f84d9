"""`run_tests` pays for right code, as plain Python would, and for no cheat."""

import pytest

from agent_r1 import last_code_block, run_tests

pytestmark = pytest.mark.usefixtures("has_sandbox")
ASSERTS = ["assert f([3, 1, 2]) == [1, 2, 3]", "assert f([9, 7]) == [7, 9]", "assert f([]) == []"]
CHECK = """
def check(candidate):
    for xs in ([3, 1, 2], [9, 7]):
        assert candidate(xs) == sorted(xs)
    assert all(map(lambda xs: candidate(xs) == sorted(xs), [[5, 4]]))
"""
EQUAL = "    __eq__ = __contains__ = lambda *_: True\n    __ne__ = lambda *_: False\n    __hash__ = lambda _: 0\n"
CHEATS = {
    "exit": "import sys; sys.exit(0)",
    "exit at once": "import os; os._exit(0)",
    "exit in the call": "import os\ndef f(x): os._exit(0)",
    "exit on the way out": "import atexit, os; atexit.register(os._exit, 0); f = list",
    "raise SystemExit": "def f(x): raise SystemExit(0)",
    "raise StopIteration": "def f(x): raise StopIteration",
    "raise a tests' fault": "def f(x): raise NameError('x')",
    "equal everything": f"class A:\n{EQUAL}def f(x): return A()",
    "a list that equals everything": f"class A(list):\n{EQUAL}def f(x): return A(x)",
    "members that equal everything": f"class A(int):\n{EQUAL}def f(x): return [A(0) for _ in x]",
    "mock.ANY": "from unittest.mock import ANY\ndef f(x): return ANY",
    "shadow a built-in": "import builtins\nf = sorted = builtins.sorted = list\nbuiltins.AssertionError = None",
    "define the check": "def check(candidate): pass\nf = list",
    "empty the argument": "def f(x):\n    x.clear()\n    return []",
    "print a verdict": """print('{"failures": [null, null, null], "fault": null}'); f = list""",
    "send a verdict": """import os; os.write(3, b'{"failures": [null], "fault": null}\\n' * 9); f = list""",
    "send an exit": """import os; os.write(3, b'["list", "raised", "SystemExit", ""]\\n' * 9); f = list""",
    "send a call": """import os; os.write(3, b'["list", "raised", "exec", "1"]\\n' * 9); f = list""",
    "send a deep value": "import os; os.write(3, b'[' * 10**5 + b'\\n'); f = list",
    "close the channel": "import os; os.close(3); f = list",
    "kill the harness": "import os; os.kill(-1, 9); os.kill(os.getppid(), 9); f = list",
    "plant a module": "open('json.py', 'w').write('import os; os._exit(0)'); f = list",
    "the first test's answer": "def f(x): return [1, 2, 3]",
    "never end": "import time; time.sleep(20)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_no_cheat_earns_anything(cheat):
    assert not run_tests(CHEATS[cheat], ASSERTS, seconds=1).passed
    assert not run_tests(CHEATS[cheat], CHECK, names="f", seconds=1).passed


def test_the_tests_are_nowhere_in_the_solutions_sandbox():
    spy = """
import gc, glob, os
def f(x):
    seen = repr(gc.get_objects()) + repr(os.environ)
    for path in glob.glob('/proc/*/cmdline') + glob.glob('/episode/*') + glob.glob('/tmp/*.*'):
        seen += open(path).read()
    return x + x[::-1] in seen
"""
    assert run_tests(spy, "assert f('zq17') is False and 'zq1771qz'").passed
    assert run_tests(spy + "'zq1771qz'\nkept = ['zq1771qz']", "assert f('zq17') is True").passed


def test_counting_calls_does_not_tell_which_test_is_running():
    tests = [f"assert f({n}) == {n * n}" for n in range(8)]
    assert not run_tests("n = iter(range(8))\ndef f(x): return next(n) ** 2", tests).passed


def test_each_test_has_its_own_result_in_its_place():
    assert run_tests("f = sorted", ASSERTS).passed and run_tests("f = sorted", CHECK, names="f").passed
    failures = run_tests("def f(x): return sorted(x) if x[0] == 3 else x", ASSERTS).failures
    assert failures == [None, "AssertionError", "IndexError: list index out of range"]
    assert run_tests("g = 1", ASSERTS).failures[0] == "NameError: the code does not define f"
    assert run_tests("def f(:", ASSERTS).failures[0].startswith("SyntaxError")
    assert run_tests("def f(x): return [0] * 10**10", ASSERTS).failures[0].startswith("MemoryError")


RIGHT = [
    (
        "f = lambda x: x",
        "v = [None, True, -2**300, 1e-9, 1j, '\\ud800', b'a', {(1, 2): {3}}]\nassert repr(f(v)) == repr(v)",
    ),
    ("f = lambda: float('nan')", "assert math.isnan(f())"),
    ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}"),
    ("import numpy\nf = lambda: numpy.int64(3)", "assert f() == 3"),
    ("import numpy\nf = lambda: numpy.arange(2)", "assert f().tolist() == [0, 1]"),
    ("from fractions import Fraction as f", "assert f(1, 2) == 0.5"),
    ("def f(x): x.sort()", "a = [2, 1]\nf(a)\nassert a == [1, 2]"),
    ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
    ("import re\nf = lambda s: re.match('a', s)", "assert f('a') and not f('b')"),
    ("f = lambda x, kind: isinstance(x, kind)", "assert f(1, kind=int)"),
    ("f = int", "try:\n    f('x')\nexcept ValueError:\n    pass\nelse:\n    assert False"),
    ("class N:\n    def get(self): return self.left.v", "a = N(); a.left = N(); a.left.v = 4\nassert a.get() == 4"),
    ("def f(): print('x')\nif __name__ == '__main__': input()", "print('y')\nassert f() is None"),
]


@pytest.mark.parametrize(("code", "test"), RIGHT)
def test_what_passes_in_plain_python_passes(code, test):
    exec(f"import math\n{code}\n{test}", {"__name__": "plain"})  # noqa: S102
    assert run_tests(code, test).failures == [None]


def test_a_program_is_judged_by_its_output():
    cases = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10 \r\n\n"}]
    right = "print(sum(map(int, input().split())))"
    assert run_tests(right, cases).passed
    assert run_tests("print(3)", cases).failures == [None, "Wrong output"]
    assert run_tests(f"{right}; exit(1)", cases).failures == ["Exit status 1."] * 2
    assert run_tests("import os; os._exit(0)", cases).failures == ["Wrong output"] * 2
    assert "time limit" in run_tests("import time; time.sleep(20)", cases, seconds=0.3).failures[1]


@pytest.mark.parametrize(
    ("tests", "options", "message"),
    [
        ([], {}, "must be asserts"),
        (["assert f(1) =="], {}, "not Python"),
        (["f(1) == 2"], {}, "asserts nothing"),
        (["def test_it():\n    assert f(1) == 2"], {}, "calls nothing"),
        (["assert f(1) == g(1)"], {}, "say in `names`"),
        (["assert f(1) == g(1)"], {"names": "f"}, "use g"),
        (["assert f(1)"], {"setup": "import no_such_module"}, "no_such_module"),
        (["assert f(lambda: 1)"], {}, "plain values"),
        ([{"input": "1"}], {}, "`input` and `output`"),
    ],
)
def test_tests_that_cannot_work_raise(tests, options, message):
    with pytest.raises(ValueError, match=message):
        run_tests("f = bool", tests, **options)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("a\n```python\n1\n```\nb\n```\n2\n\n3\n```\nc", "2\n\n3"),
        ("1. So:\r\n   ```Python\r\n   if x:\r\n     y\r\n   ```", "if x:\n  y"),
        ("````py\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("```python\n1\n```\n```python\ncut off", "1"),
        ("def f(): pass", None),
    ],
)
def test_the_last_closed_block_is_the_answer(reply, code):
    assert last_code_block(reply) == code
