"""The rules of the shop: from a state and an action to the next state. It remembers no shopper."""

from dataclasses import dataclass
from typing import Any, Literal

from recipes.webshop.env import pages
from recipes.webshop.env.full_catalog import Catalog
from recipes.webshop.env.goals import Goal
from recipes.webshop.env.nouns import NounFinder
from recipes.webshop.env.pages import RESULTS_PER_PAGE, Page
from recipes.webshop.env.products import Product
from recipes.webshop.env.score import score_purchase
from recipes.webshop.env.state import MAX_ACTION_CHARACTERS, ImpossibleState, State

SEARCH_TOP_K = 50
SEARCH_ACTION = "search[<words>]"
BAD_FORMAT, BAD_TARGET = "invalid_action_format", "click_target_not_available"


def parse_action(action: str) -> tuple[Literal["search", "click"], str] | None:
    """Parse `search[words]` or `click[label]` into its verb and normalized argument, or return None."""
    verb, _, rest = action.strip().partition("[")
    if len(action) > MAX_ACTION_CHARACTERS or not rest.endswith("]") or not (argument := _plain(rest[:-1])):
        return None
    match _plain(verb):
        case "search":
            # Lower-casing lengthens a few letters.
            return "search", argument[:MAX_ACTION_CHARACTERS]
        case "click":
            return "click", argument
    return None


def available_actions(state: State, page: Page) -> list[str]:
    return [SEARCH_ACTION] if state.page_type == "home" else [f"click[{label}]" for label in page.links]


@dataclass(frozen=True)
class Shop:
    catalog: Catalog
    nouns_of: NounFinder

    def act(self, state: State, action: str) -> tuple[State, str | None]:
        """The next state and, if the action changed nothing, why. As in the original, any page takes a search."""
        if state.page_type == "done":
            raise ImpossibleState("the episode is over. Call /reset")
        links = {_plain(label): target for label, target in self.page(state).links.items()}
        match parse_action(action):
            case "search", words:
                following, error = State(page_type="search_results", query=words), None
            case "click", label:
                following, error = (links[label], None) if label in links else (state, BAD_TARGET)
            case _:
                following, error = state, BAD_FORMAT
        return following.but(last_action=action[:MAX_ACTION_CHARACTERS]), error

    def page(self, state: State) -> Page:
        if (state.page_type == "subpage") != (state.subpage is not None):
            raise ImpossibleState("subpage must be given on a subpage, and only there")
        if state.page_type == "home":
            return pages.home_page()
        if state.page_type == "search_results":
            return self._results(state)
        show = {"item": pages.item_page, "subpage": pages.subpage, "done": pages.done_page}[state.page_type]
        return show(state, self._product(state))

    def score(self, goal: Goal, state: State) -> dict[str, Any]:
        product = self._product(state)
        return score_purchase(goal, product, product.price, state.selected_options, self.nouns_of)

    def _results(self, state: State) -> Page:
        found = self.catalog.search(state.query, SEARCH_TOP_K)
        shown = found[(state.page_num - 1) * RESULTS_PER_PAGE : state.page_num * RESULTS_PER_PAGE]
        if not shown and state.page_num > 1:
            raise ImpossibleState("page_num is past the last page of results")
        return pages.results_page(state, [self.catalog.product(asin) for asin in shown], len(found))

    def _product(self, state: State) -> Product:
        try:
            product = self.catalog.product(state.asin or "")
        except KeyError:
            raise ImpossibleState(f"there is no product {state.asin!r:.40}") from None
        for name, value in state.selected_options.items():
            if value not in product.options.get(name, ()):
                raise ImpossibleState(f"the product {product.asin} has no option {name!r:.40}: {value!r:.40}")
        return product


def _plain(label: str) -> str:
    return " ".join(label.lower().split())
