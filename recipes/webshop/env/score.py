"""The score of a purchase, as the original benchmark gives it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from recipes.webshop.env.goals import Goal
from recipes.webshop.env.products import Product

SIMILAR_ABOVE = 85
COLOURS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo caramel
champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal dark denim
eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory ivy khaki
lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom mustard
natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell silver
skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905


def score_purchase(
    goal: Goal, product: Product, price: float, options: Mapping[str, str], nouns_of: Callable[[str], list[str]]
) -> dict[str, Any]:
    """`task_score`, from 0 to 1, and its parts under the original's names."""
    parts = _type_match(goal, product, nouns_of)
    attributes = sum(_has_attribute(product, attribute) for attribute in goal.attributes)
    chosen = [_colour_or_text(value) for value in options.values()]
    wanted = goal.goal_options.items() if isinstance(goal.goal_options, dict) else goal.goal_options
    matched_options = sum(_like_any(_colour_or_text(option), chosen) for option in wanted)
    affordable = price <= goal.price_upper
    share = (attributes + matched_options + affordable) / (len(goal.attributes) + len(wanted) + 1)
    parts |= {"task_score": share * parts["r_type"], "r_att": attributes / len(goal.attributes), "r_price": affordable}
    return parts | ({"r_option": matched_options / len(wanted)} if wanted else {})


def _type_match(goal: Goal, product: Product, nouns_of: Callable[[str], list[str]]) -> dict[str, Any]:
    wanted = nouns_of(goal.name)
    # A noun that the goal's title repeats counts once above the line, and each time below it.
    title = len(set(wanted) & set(nouns_of(product.name))) / len(wanted) if wanted else 0.2
    same_query = product.query == goal.query
    same_category = len(_categories(product.product_category) & _categories(goal.product_category)) >= 2
    if title == 0:
        factor = 0.0
    elif title < 0.1:
        factor = 0.1
    else:
        factor = 1.0 if same_query or same_category or title > 0.2 else 0.5
    return {"r_type": factor, "title_score": title, "query_match": same_query, "category_match": same_category}


def _categories(path: str) -> set[str]:
    return {name.strip() for name in path.split("›")}


def _has_attribute(product: Product, attribute: str) -> bool:
    shown = (product.name, " ".join(product.small_description), product.full_description)
    return _like_any(attribute, product.attributes) or any(attribute in part.lower() for part in shown)


def _colour_or_text(option: str | tuple[str, str]) -> str:
    """The first known colour in an option, or else the option as text.

    The original passes a synthetic goal's (name, value) whole, so there a colour counts only as an exact value. That is
    why buying exactly what such a goal asks for can score below 1.
    """
    return next((colour for colour in COLOURS if colour in option), str(option))


def _like_any(wanted: str, candidates: Iterable[str]) -> bool:
    from thefuzz import fuzz

    return any(fuzz.token_set_ratio(candidate, wanted) > SIMILAR_ABOVE for candidate in candidates)
