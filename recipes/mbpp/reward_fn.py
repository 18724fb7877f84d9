"""The MBPP score: 1 if the reply's last code block passes all of the problem's tests, else 0."""

import json
from collections.abc import Mapping
from typing import Any

from agent_r1 import last_code_block, read_reply, run_tests


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    seconds: float = 10,
) -> dict[str, float]:
    """`ground_truth` is JSON with the `tests`, `setup` and `names` of `run_tests`."""
    reply = read_reply(solution_str)
    code = None if reply.calls else last_code_block(reply.content)
    if not code:
        return {"score": 0.0, "has_code": 0.0, "tests_passed": 0.0}
    verdict = run_tests(code, **json.loads(ground_truth), seconds=seconds)
    share = verdict.failures.count(None) / len(verdict.failures)
    return {"score": float(verdict.passed), "has_code": 1.0, "tests_passed": share}
