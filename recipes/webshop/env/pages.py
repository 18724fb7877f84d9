"""The shop's pages: the text of each, and where a click on it leads. What can be clicked stands in brackets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from recipes.webshop.env.products import Product
from recipes.webshop.env.state import HOME, State, Subpage

RESULTS_PER_PAGE = 10
MAX_SUBPAGE_CHARACTERS = 4000
BACK_TO_SEARCH, BACK_TO_ITEM, PREVIOUS, NEXT, BUY = "Back to Search", "Back to Item", "< Prev", "Next >", "Buy Now"


@dataclass(frozen=True)
class Page:
    text: str
    links: dict[str, State]
    """The state that each click leads to, by the label that the page shows."""


def home_page() -> Page:
    return Page("WebShop\nSearch for a product.", {})


def results_page(state: State, products: Sequence[Product], total: int) -> Page:
    buttons = {BACK_TO_SEARCH: HOME}
    if state.page_num > 1:
        buttons[PREVIOUS] = state.but(page_num=state.page_num - 1)
    if state.page_num * RESULTS_PER_PAGE < total:
        buttons[NEXT] = state.but(page_num=state.page_num + 1)
    lines = [_bracketed(*buttons), f"Page {state.page_num} (Total results: {total})"]
    lines += [f"[{product.asin}] {product.name} | {_price_tag(product)}" for product in products]
    items = {each.asin: state.but(page_type="item", asin=each.asin, selected_options={}) for each in products}
    return Page("\n".join(lines), items | buttons)


def item_page(state: State, product: Product) -> Page:
    above = {
        BACK_TO_SEARCH: HOME,
        PREVIOUS: state.but(page_type="search_results", asin=None, selected_options={}),
    }
    below = {name: state.but(page_type="subpage", subpage=name) for name in get_args(Subpage)}
    below[BUY] = state.but(page_type="done")
    lines = [_bracketed(*above), product.name, f"Price: {_price_tag(product)}", "Rating: N.A."]
    lines += [f"{name}: {_bracketed(*values)}" for name, values in product.options.items() if any(values)]
    lines += [*_selection(state), _bracketed(*below)]
    return Page("\n".join(lines), _option_links(state, product) | below | above)


def subpage(state: State, product: Product) -> Page:
    item = state.but(page_type="item", subpage=None)
    buttons = {BACK_TO_SEARCH: HOME, PREVIOUS: item, BACK_TO_ITEM: item}
    features = "\n".join(f"- {point.strip()}" for point in product.small_description if point.strip())
    # The original ships no reviews either.
    content = {"Description": product.full_description.strip(), "Features": features}.get(str(state.subpage))
    lines = [_bracketed(*buttons), f"{state.subpage} of {product.name}", (content or "None.")[:MAX_SUBPAGE_CHARACTERS]]
    return Page("\n".join(lines), buttons)


def done_page(state: State, product: Product) -> Page:
    return Page("\n".join(["Thank you for shopping with us!", f"Bought: {product.name}", *_selection(state)]), {})


def _option_links(state: State, product: Product) -> dict[str, State]:
    """The state that a click on each option's value leads to.

    A value that several groups share goes to the first that does not have it yet, so that each can be set.
    """
    selected = state.selected_options
    groups: dict[str, str] = {}
    for name, values in product.options.items():
        for value in filter(str.strip, values):
            if value not in groups or selected.get(groups[value]) == value:
                groups[value] = name
    return {value: state.but(selected_options=selected | {name: value}) for value, name in groups.items()}


def _selection(state: State) -> list[str]:
    """The page's line of selected options, if any. They are sorted, so that the order of clicks does not change it."""
    chosen = "; ".join(f"{name}: {value}" for name, value in sorted(state.selected_options.items()))
    return [f"Selected: {chosen}"] if chosen else []


def _price_tag(product: Product) -> str:
    return " to ".join(f"${amount:.2f}" for amount in product.pricing)


def _bracketed(*labels: str) -> str:
    return " ".join(f"[{label}]" for label in dict.fromkeys(labels) if label.strip())
