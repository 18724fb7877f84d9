"""Chat templates of our own, and what is put before a model's.

What changes a prompt is written in Jinja, so that the saved tokenizer gives a server the prompts that were trained on.
"""

import json
from collections.abc import Mapping
from typing import Any

from agent_r1.chat import hermes

MARK = "{#- Tools are described by agent_r1. -#}"
FOR_BASE_MODELS = (
    "{%- for message in messages %}{{ message.role | capitalize ~ ':\\n' ~ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
COMPACT = (
    "{%- for message in messages %}{{ message.content }}"
    "{{ {'assistant': eos_token, 'system': '\\n'}.get(message.role, '\\n>') }}{% endfor %}"
)
"""A minimal template, for a model that is trained on it: a turn costs three tokens, where ChatML takes eleven."""
_DESCRIBE_TOOLS = """
{%- if tools %}
  {%- set about = BEFORE ~ tools | map('tojson') | join('\\n') ~ AFTER %}
  {%- if messages and messages[0].role == 'system' %}
    {%- set messages = [dict(messages[0], content=messages[0].content ~ '\\n\\n' ~ about)] + messages[1:] %}
  {%- else %}
    {%- set messages = [{'role': 'system', 'content': about}] + messages %}
  {%- endif %}
{%- endif %}
{%- set tools = none -%}
"""
_CALLS_AS_TEXT = """
{%- if messages | selectattr('tool_calls') | list %}
  {%- set plain = namespace(messages=[]) %}
  {%- for message in messages %}
    {%- if message.role == 'tool' %}
      {%- set text = '<tool_response>\\n' ~ message.content ~ '\\n</tool_response>' %}
      {%- if not loop.first and loop.previtem.role == 'tool' %}
        {%- set text = plain.messages[-1].content ~ '\\n' ~ text %}
        {%- set plain.messages = plain.messages[:-1] %}
      {%- endif %}
      {%- set plain.messages = plain.messages + [{'role': 'user', 'content': text}] %}
    {%- elif message.tool_calls %}
      {%- set plain.parts = [message.content] if message.content else [] %}
      {%- for call in message.tool_calls | map(attribute='function') %}
        {%- set arguments = call.arguments if call.arguments is string else call.arguments | tojson %}
        {%- set body = '{"name": ' ~ call.name | tojson ~ ', "arguments": ' ~ (arguments or '{}') ~ '}' %}
        {%- set plain.parts = plain.parts + ['<tool_call>\\n' ~ body ~ '\\n</tool_call>'] %}
      {%- endfor %}
      {%- set plain.messages = plain.messages + [{'role': message.role, 'content': plain.parts | join('\\n')}] %}
    {%- else %}
      {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
  {%- endfor %}
  {%- set messages = plain.messages %}
{%- endif -%}
"""
_TEXTS_AS_PARTS = """
{%- set listed = namespace(messages=[]) %}
{%- for message in messages %}
  {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
  {%- set listed.messages = listed.messages + [dict(message, content=parts)] %}
{%- endfor %}
{%- set messages = listed.messages -%}
"""


def as_one(template: str | Mapping[str, str]) -> str:
    """A tokenizer's chat templates as one. Some have a separate template for prompts with tools."""
    if isinstance(template, str):
        return template
    with_tools = template.get("tool_use", template["default"])
    return "{% if tools %}" + with_tools + "{% else %}" + template["default"] + "{% endif %}"


def describing_tools(template: str, example: str) -> str:
    """Extend a template that ignores `tools` to describe them in the system message."""
    texts = {"BEFORE": hermes.BEFORE_TOOLS, "AFTER": hermes.AFTER_TOOLS + example}
    before = _DESCRIBE_TOOLS.strip()
    for name, text in texts.items():
        before = before.replace(name, _literal(text))
    return MARK + before + _apart(template)


def teaching_hermes(template: str) -> str:
    example = f"{hermes.OPEN}\n{hermes.EXAMPLE}\n{hermes.CLOSE}"
    return describing_tools(_CALLS_AS_TEXT.strip() + _apart(template), example)


def taking_texts(template: str) -> str:
    """Extend a template that takes only lists of parts, and would leave a plain text out without a word."""
    return _TEXTS_AS_PARTS.strip() + _apart(template)


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    lines = (f"{{%- set {name} = {name} | default({_literal(value)}) -%}}" for name, value in arguments.items())
    return "".join(lines) + _apart(template) if arguments else template


def _apart(template: str) -> str:
    """The template behind an empty expression, so that a tag before it cannot strip its leading whitespace."""
    return "{{ '' }}" + template


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
