"""The types that settings are made of."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from agent_r1.config.user_values import UserSettings, storable

T = TypeVar("T")


class Effect(Enum):
    """What a change of a setting changes. One that is not marked changes both training and validation."""

    BOTH = auto()
    TRAINING = auto()
    VALIDATION = auto()
    NONE = auto()


TrainingOnly = Annotated[T, Effect.TRAINING]
ValidationOnly = Annotated[T, Effect.VALIDATION]
Operational = Annotated[T, Effect.NONE]
"""Marks a setting that decides where, how fast or how long a run works, and not what it learns or measures."""


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[int, Field(ge=-1)]
"""A limit or a frequency, where -1 (or 0) means no limit, or never."""
Names = Annotated[list[str], BeforeValidator(as_list)]
UserSection = Annotated[dict[str, Any], AfterValidator(UserSettings), PlainSerializer(storable, when_used="json")]
"""Settings whose names and values are the user's own."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, validate_default=True)
