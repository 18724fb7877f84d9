"""The settings under `tinker`. docs/cluster.md says what each does."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from agent_r1.config.fields import Section

HOUR = 3600
TEN_YEARS = 10 * 365 * 24 * HOUR


class TinkerConfig(Section):
    # No user:password@, since the config is written to the run folder.
    base_url: Annotated[str, Field(pattern=r"^https?://[^@\s]+$")] | None = None
    timeout: PositiveFloat = HOUR
    checkpoint_ttl: Annotated[int, Field(ge=HOUR, le=TEN_YEARS)] | None = None
