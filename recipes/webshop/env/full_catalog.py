"""The catalogue: products in SQLite, and a BM25 index beside them. Neither is ever loaded whole."""

import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from agent_r1.data.text_index import TextIndex, build_text_index
from agent_r1.errors import DataError
from agent_r1.files import atomic, write_text
from recipes.webshop.env.goals import FORMAT_KEY, FORMAT_VERSION
from recipes.webshop.env.products import ATTRIBUTE_FIELDS, Product, read_product
from recipes.webshop.layout import INDEX, STORE

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA page_size = 16384;
CREATE TABLE products (asin TEXT PRIMARY KEY, product_json TEXT NOT NULL);
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
"""
FINGERPRINT = "store.sha256"
FINGERPRINTED_BYTES = 2**20
REMEDY = "Pull the data again, or build it from WebShop's own files: agent-r1 dataset pull webshop --source FOLDER"


class Catalog:
    """Searches and reads the products, from any number of threads. A store without an index gets one first."""

    def __init__(self, folder: Path) -> None:
        ensure_index(folder)
        self._path = folder / STORE
        self._store, self._lock = _open(self._path), threading.Lock()
        self._index = TextIndex(folder / INDEX)

    def __len__(self) -> int:
        return len(self._index)

    def search(self, words: str, limit: int) -> list[str]:
        """The ASINs of the products that best match these words, best first."""
        return [hit.id for hit in self._index.search(words, limit)]

    def product(self, asin: str) -> Product:
        """The product with this ASIN. Raises KeyError if there is none."""
        with self._lock:
            found = self._store.execute("SELECT product_json FROM products WHERE asin = ?", (asin,)).fetchone()
        if found is None:
            raise KeyError(asin)
        return _stored_product(self._path, asin, found[0])[0]


def write_store(folder: Path, products: Iterable[Product]) -> None:
    """Write the products, whose ASINs must differ, to the SQLite store. The file appears whole or not at all."""
    path = folder / STORE
    rows = ((product.asin, json.dumps(vars(product), ensure_ascii=False)) for product in products)
    try:
        with atomic(path) as partial, closing(sqlite3.connect(partial)) as store, store:
            store.executescript(SCHEMA)
            store.executemany("INSERT INTO products VALUES (?, ?)", rows)
            store.execute("INSERT INTO meta VALUES (?, ?)", (FORMAT_KEY, FORMAT_VERSION))
            # Two builds may differ only in the middle, where the fingerprint does not look.
            (folder / INDEX / FINGERPRINT).unlink(missing_ok=True)
    except sqlite3.Error as error:
        raise DataError(f"Cannot write {path} ({error}). Check the free space there and in TMPDIR.") from error


def was_built_here(path: Path) -> bool:
    """Whether this recipe built the store. The release's has no format version."""
    with closing(_open(path)) as store:
        return _format_of(store) is not None


def ensure_index(folder: Path) -> None:
    if has_index(folder):
        return
    try:
        with FileLock(folder / f".{INDEX}.lock"):
            if not has_index(folder):
                fingerprint = _fingerprint(folder / STORE)
                build_text_index(folder / INDEX, _searched_texts(folder / STORE))
                write_text(folder / INDEX / FINGERPRINT, fingerprint)
    except OSError as error:
        raise DataError(
            f"Cannot write the search index in {folder} ({error}). If that folder is read-only, link its files into "
            "one that is not, and use that."
        ) from error


def has_index(folder: Path) -> bool:
    """Whether the folder has a search index that was built from the store that is there now."""
    fingerprint, stamp = _fingerprint(folder / STORE), folder / INDEX / FINGERPRINT
    return stamp.is_file() and stamp.read_bytes() == fingerprint.encode()


def _fingerprint(path: Path) -> str:
    """A hash of the store's size and both ends. SQLite's header counts changes, and hashing it all would be slow."""
    with _reading(path), path.open("rb") as file:
        head, size = file.read(FINGERPRINTED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - FINGERPRINTED_BYTES))
        return hashlib.sha256(b"%d %b %b" % (size, head, file.read())).hexdigest()


def _searched_texts(path: Path) -> Iterator[tuple[str, str]]:
    any_attributes = False
    with closing(_open(path)) as store, _reading(path):
        for asin, content in store.execute("SELECT asin, product_json FROM products"):
            product, names_attributes = _stored_product(path, asin, content)
            any_attributes |= names_attributes
            yield asin, product.searched_text
    if not any_attributes:
        raise DataError(f"{path} has no product with a field 'attributes', which the score needs. {REMEDY}")


def _stored_product(path: Path, asin: str, content: str) -> tuple[Product, bool]:
    """The product, and whether its record has a field for attributes."""
    try:
        record = {**json.loads(content), "asin": asin}
        return read_product(record), any(field in record for field in ATTRIBUTE_FIELDS)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path}, product {asin}: {error} {REMEDY}") from error


def _open(path: Path) -> sqlite3.Connection:
    with _reading(path):
        store = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False)
        if _format_of(store) not in (None, str(FORMAT_VERSION)):
            store.close()
            raise DataError(f"Another version of agent_r1 wrote {path}. {REMEDY}")
    return store


def _format_of(store: sqlite3.Connection) -> str | None:
    found = store.execute("SELECT value FROM meta WHERE key = ?", (FORMAT_KEY,)).fetchone()
    return found and str(found[0])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise DataError(f"{path} cannot be read ({error}). {REMEDY}") from error
