"""WebShop's own files, streamed: the catalogue has gigabytes, and its attributes a million entries."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agent_r1.data.json_rows import json_entries
from agent_r1.data.tables import iter_rows
from agent_r1.data.tasks import row_errors
from agent_r1.errors import DataError
from recipes.webshop.env.fields import text, texts
from recipes.webshop.env.products import Product, read_product

CATALOGUE_COLUMNS = (
    *("asin", "name", "full_description", "small_description", "pricing", "customization_options"),
    *("category", "query", "product_category"),
)
SMALL = "_1000"
MAX_ASIN_CHARACTERS = 10


@dataclass(frozen=True)
class RawFiles:
    catalogue: Path
    attributes: Path
    human_instructions: Path | None
    is_small: bool


@dataclass(frozen=True)
class Listing:
    product: Product
    synthetic_instruction: dict[str, Any]
    human_instructions: list[dict[str, Any]]


def find_raw_files(source: Path) -> RawFiles:
    """Find WebShop's raw files from a folder or a catalogue's file. A folder with both gives the full catalogue."""
    folder = source.parent if source.is_file() else source
    catalogue = source if source.is_file() else _find(folder, "items_shuffle") or _find(folder, f"items_shuffle{SMALL}")
    if catalogue is None:
        raise DataError(
            f"{source} holds no items_shuffle.json or items_shuffle{SMALL}.json. Give WebShop's data folder."
        )
    is_small = SMALL in catalogue.name
    name = f"items_ins_v2{SMALL * is_small}"
    if (attributes := _find(folder, name)) is None:
        raise DataError(
            f"{folder} has no {name}.json, whose attributes the score needs. Put it beside {catalogue.name}."
        )
    return RawFiles(catalogue, attributes, _find(folder, "items_human_ins"), is_small)


def _find(folder: Path, stem: str) -> Path | None:
    return next((path for suffix in (".json", ".json.gz") if (path := folder / f"{stem}{suffix}").is_file()), None)


def read_listings(files: RawFiles) -> Iterator[Listing]:
    """Yield each product with its instructions, in order. Repeated, empty, overlong and "nan" ASINs are dropped."""
    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE seen (asin TEXT PRIMARY KEY) WITHOUT ROWID")
        attributes = _ByAsin(scratch, "attributes", files.attributes, dict)
        instructions = _ByAsin(scratch, "instructions", files.human_instructions, list)
        any_known = False
        for place, record in iter_rows(files.catalogue, CATALOGUE_COLUMNS):
            with row_errors(str(files.catalogue), place):
                if "asin" not in record:
                    raise ValueError("the product has no 'asin'.")
                if (asin := text(record["asin"], "asin")) in ("", "nan") or len(asin) > MAX_ASIN_CHARACTERS:
                    continue
                if not scratch.execute("INSERT OR IGNORE INTO seen VALUES (?)", (asin,)).rowcount:
                    continue
                product = read_product(record)
            entry = attributes.get(asin)
            any_known |= "attributes" in entry
            with row_errors(str(files.attributes), asin):
                product = replace(product, attributes=texts(entry.get("attributes"), "attributes"))
            yield Listing(product, entry, instructions.get(asin))
    if not any_known:
        raise DataError(f"{files.attributes} has attributes for no product of {files.catalogue}. Use its own file.")


class _ByAsin:
    """A JSON object that maps ASINs to values of one kind, kept on disk."""

    def __init__(self, scratch: sqlite3.Connection, table: str, path: Path | None, kind: type) -> None:
        self._scratch, self._table, self._kind = scratch, table, kind
        scratch.execute(f"CREATE TABLE {table} (asin TEXT PRIMARY KEY, value TEXT)")
        if path:
            scratch.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", self._entries(path))

    def get(self, asin: str) -> Any:
        found = self._scratch.execute(f"SELECT value FROM {self._table} WHERE asin = ?", (asin,)).fetchone()
        return json.loads(found[0]) if found else self._kind()

    def _entries(self, path: Path) -> Iterator[tuple[str, str]]:
        form = f"It must be UTF-8 JSON that maps each ASIN to {'a list' if self._kind is list else 'an object'}."
        return ((asin, json.dumps(value)) for asin, value in json_entries(path, self._kind, form))
