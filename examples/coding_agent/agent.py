"""A small coding agent. It runs in the sandbox, so it may run whatever the model writes.

It shows the model the folder's files, and then runs each code block of a reply in bash, until a reply has none.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

SYSTEM = (
    "You fix a bug in the current folder. Reply with one bash code block to run it and see its output. "
    "Write a file with a here-document. When the bug is fixed, reply without a code block."
)
MAX_TURNS = 4


def ask(messages: list[dict[str, str]]) -> str:
    body = json.dumps({"model": "policy", "messages": messages}).encode()
    request = Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"] or ""


def run(command: str) -> str:
    done = subprocess.run(["timeout", "10", "bash"], input=command.encode(), capture_output=True)
    return (done.stdout + done.stderr).decode(errors="replace")[-1000:] or f"Exit status {done.returncode}."


listing = "\n".join(f"{path}:\n{path.read_text()}" for path in sorted(Path().glob("*.py")))
messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{sys.stdin.read()}\n\n{listing}"}]
for _ in range(MAX_TURNS):
    reply = ask(messages)
    if not (block := re.search(r"```(?:bash|sh)?\n(.*?)```", reply, re.DOTALL)):
        break
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": run(block[1])}]
