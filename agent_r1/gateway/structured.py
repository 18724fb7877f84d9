"""Structured output. The schema goes into the prompt and constrains nothing, so sampling stays on-policy."""

import json
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from agent_r1.gateway.request import Refusal

ANY_OBJECT = {"type": "object"}


class MisfitError(Exception):
    """The flow raised after a reply that did not fit the schema it had asked for."""


def wanted_schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            try:
                Draft202012Validator.check_schema(schema)
            except SchemaError as error:
                raise Refusal(f"The schema is not valid: {error.message:.200}.", "response_format") from None
            return schema
        case {"type": "json_object"}:
            return ANY_OBJECT
    raise Refusal(f"response_format={response_format!r:.60} is not supported.", "response_format")


def instruction(schema: dict[str, Any]) -> str:
    fitting = "" if schema == ANY_OBJECT else f" It must fit this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    return f"Give your final answer as JSON, and nothing else.{fitting}"


def misfit(content: str, schema: dict[str, Any]) -> str | None:
    try:
        # With a registry of its own, no $ref is fetched from the network.
        problem = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(json.loads(content)))
    except (ValueError, RecursionError) as error:
        return f"The reply is not JSON: {error}."
    except Unresolvable as error:
        raise Refusal(f"The schema refers to something outside it: {error}.", "response_format") from None
    return problem and f"The reply does not fit the schema: {problem.message:.200}."
