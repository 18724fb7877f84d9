"""The settings under `tinker`. docs/cluster.md says what each does."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat

from agent_r1.config.fields import Section
from agent_r1.config.urls import is_base_url

HOUR = 3600
TEN_YEARS = 10 * 365 * 24 * HOUR


def _url(text: str) -> str:
    if not is_base_url(text):
        raise ValueError("write it like https://host, with no password in it")
    return text


class TinkerConfig(Section):
    base_url: Annotated[str, AfterValidator(_url)] | None = None
    timeout: PositiveFloat = HOUR
    checkpoint_ttl: Annotated[int, Field(ge=HOUR, le=TEN_YEARS)] | None = None
