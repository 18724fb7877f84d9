"""The recipe's own settings, checked. base.yaml has their defaults."""

from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from agent_r1.errors import ConfigError
from recipes.paper_search.papers import read_date

MAX_SEARCH_HITS = 100
MAX_LINKS = 500

Count = Annotated[int, Field(ge=1)]
LinkLimit = Annotated[int, Field(ge=0, le=MAX_LINKS)]
Positive = Annotated[float, Field(gt=0)]
Score = Annotated[float, Field(ge=0, le=1)]
Cost = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    data_dir: Path
    paper_url: str | None
    paper_requests_per_second: Positive | None
    search_source: Literal["papers", "serper"]
    serper_url: str
    cutoff_date: Annotated[date | None, BeforeValidator(partial(read_date, column="it"))]
    selector_url: str | None
    selector_model: str
    selector_device: str
    selector_prompt: str | None
    selector_last_class: Literal["irrelevant", "relevant"]
    service_timeout: Positive
    search_top_k: Annotated[int, Field(ge=1, le=MAX_SEARCH_HITS)]
    citations_limit: LinkLimit
    references_limit: LinkLimit
    max_parallel_calls: Count
    reward: Literal["selector", "labels"]
    reward_top_k: Count
    use_discrete_reward: bool
    score_threshold: Score
    pool_threshold: Score
    search_cost: Cost
    expand_cost: Cost
    shown_papers: Count
    abstract_words: Annotated[int, Field(ge=0)]
    prompt_style: Literal["compact", "short", "reasoning"]

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(f"recipe.{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None

    @model_validator(mode="after")
    def _check_selector(self) -> Self:
        if not self.selector_url and (self.selector_prompt or self.selector_last_class != "irrelevant"):
            raise ConfigError(
                "recipe.selector_prompt and recipe.selector_last_class describe a selector of your own. "
                "Set recipe.selector_url too."
            )
        if self.selector_prompt and not all(field in self.selector_prompt for field in ("{query}", "{title}")):
            raise ConfigError("recipe.selector_prompt must contain {query} and {title}, and may contain {abstract}.")
        return self
