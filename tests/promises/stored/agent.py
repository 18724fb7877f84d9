"""The user's code of the stored runs."""

import json
import zlib
from urllib.request import ProxyHandler, Request, build_opener

from agent_r1 import rollout


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def compute_score(data_source, solution_str, ground_truth, extra_info):
    """Arbitrary, so that rewards differ and there is a gradient."""
    return zlib.crc32(f"{solution_str} {ground_truth}".encode()) % 5 / 4


@rollout
def call_routes(task, config):
    """Its task lists routes of the gateway. Any status but success fails the episode."""
    body = json.dumps({"model": config.model, "messages": task.messages}).encode()
    for method, path in map(str.split, task.instruction.splitlines()):
        headers = {"Content-Type": "application/json"}
        request = Request(config.base_url + path, body if method == "POST" else None, headers)
        build_opener(ProxyHandler({})).open(request).close()
