"""Calls in the form `verb[argument]`, which costs a small model a few tokens where JSON costs thirty."""

import re
from collections.abc import Mapping
from dataclasses import replace

from agent_r1.chat import hermes
from agent_r1.chat.reply import read_reply
from agent_r1.flow.environment import Action

SHORT_CALL = re.compile(r"^ *(\w+)\[(.*)\] *$", re.MULTILINE)


def with_short_calls(action: Action, verbs: Mapping[str, tuple[str, str]]) -> Action:
    """Each line `verb[argument]` becomes a call of that verb's tool and parameter, unless the reply has calls."""
    reply = read_reply(action.text)
    found = [(*verbs[verb], argument) for verb, argument in SHORT_CALL.findall(reply.content) if verb in verbs]
    if reply.calls or not found:
        return action
    calls = (hermes.write_call(tool, {parameter: argument}) for tool, parameter, argument in found)
    return replace(action, text="\n".join(calls))
