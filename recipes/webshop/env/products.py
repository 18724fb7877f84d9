"""A product, from a raw record, from one that WebShop's loader has prepared, or from the store."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recipes.webshop.env.fields import first_of, text, texts

ATTRIBUTE_FIELDS = ("attributes", "Attributes")
PRICE_IF_MISSING = 100.0
AMOUNT = r"\$?\s*(\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
"""An amount in dollars. Commas may stand only between thousands, so that 12,99 is not read as 1299."""


@dataclass(frozen=True)
class Product:
    """A product of the shop. The fields keep the names of the raw catalogue."""

    asin: str
    name: str
    full_description: str
    small_description: list[str]
    """The bullet points."""
    pricing: list[float]
    """One price, or the two ends of a range."""
    options: dict[str, list[str]]
    attributes: list[str]
    """The attributes that the score uses, which are hidden from the shopper."""
    category: str
    query: str
    product_category: str

    @property
    def price(self) -> float:
        return min(self.pricing)

    @property
    def searched_text(self) -> str:
        """The text to index. As in the original, it has only the first bullet point, and no hidden attributes."""
        options = (f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.name, self.full_description, *self.small_description[:1], ", and ".join(options)])


def read_product(record: Mapping[str, Any]) -> Product:
    if (name := first_of(record, "name", "Title", "title")) is None:
        raise ValueError(f"the product has no 'name' (it has: {', '.join(record):.200}).")
    bullets = first_of(record, "small_description", "BulletPoints", "bullet_points")
    return Product(
        asin=text(record.get("asin"), "asin"),
        name=text(name, "name"),
        full_description=text(first_of(record, "full_description", "Description", "description"), "full_description"),
        small_description=texts(bullets, "small_description"),
        pricing=_pricing(first_of(record, "pricing", "price")),
        options=_options(first_of(record, "options", "customization_options")),
        attributes=texts(first_of(record, *ATTRIBUTE_FIELDS), "attributes"),
        category=text(record.get("category"), "category"),
        query=text(record.get("query"), "query").lower().strip(),
        product_category=text(record.get("product_category"), "product_category"),
    )


def _pricing(value: Any) -> list[float]:
    if value in (None, "", []):
        return [PRICE_IF_MISSING]
    if isinstance(value, str):
        # Each amount starts at a dollar sign, and words may follow it.
        parts = value.split("$")[1:3] or [value]
        found = (re.fullmatch(rf"{AMOUNT}(?:[^\d,.].*)?", part, re.DOTALL) for part in parts)
        amounts: list[Any] = [match and float(match[1].replace(",", "")) for match in found]
    else:
        amounts = value[:2] if isinstance(value, list) else [value]
    if not all(type(amount) in (int, float) and 0 <= amount < 1e12 for amount in amounts):
        raise ValueError(f'\'pricing\' must be like "$19.99" or "$19.99 - $27.99", not {value!r:.60}.')
    return [float(amount) for amount in amounts]


def _options(groups: Any) -> dict[str, list[str]]:
    if not groups:
        return {}
    if not isinstance(groups, dict) or not all(isinstance(each, list | None) for each in groups.values()):
        raise ValueError(f"'customization_options' must map names to lists of {{value}}, not be {groups!r:.60}.")
    return {
        text(name, "customization_options").lower(): [_option_value(choice) for choice in choices]
        for name, choices in groups.items()
        if choices is not None
    }


def _option_value(choice: Any) -> str:
    if isinstance(choice, dict) and "value" in choice:
        return text(choice["value"], "customization_options").strip().replace("/", " | ").lower()
    return text(choice, "options")
