"""Where a shopper stands. The client keeps it, so that the server need not."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_ACTION_CHARACTERS = 1000
MAX_OPTION_GROUPS = 100

Short = Annotated[str, Field(max_length=MAX_ACTION_CHARACTERS)]
Subpage = Literal["Description", "Features", "Reviews"]


class State(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    page_type: Literal["home", "search_results", "item", "subpage", "done"]
    query: Short = ""
    page_num: Annotated[int, Field(ge=1)] = 1
    asin: Short | None = None
    subpage: Subpage | None = None
    selected_options: Annotated[dict[str, str], Field(max_length=MAX_OPTION_GROUPS)] = {}
    last_action: Short | None = None

    def but(self, **changes: object) -> "State":
        return self.model_copy(update=changes)


class ImpossibleState(Exception):
    """Raised for a state that no shopper can have reached."""


HOME = State(page_type="home")
