"""Checking the shape of a service's reply."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agent_r1.services.http import ServiceError

M = TypeVar("M", bound=BaseModel)


def parsed(model: type[M], reply: Any, address: str, protocol: str) -> M:
    """Validate a reply against a model. Another shape raises, as it would otherwise pass for an empty result."""
    try:
        return model.model_validate(reply)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the whole reply"
        raise ServiceError(
            f"{address} does not answer like {protocol} ({place}: {fault['msg']}). Check the URL."
        ) from None
