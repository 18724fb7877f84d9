"""A text-to-SQL agent. It may try queries, and its last reply is a query that has to give the right rows."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from agent_r1 import ToolError, read_reply, train

TABLE = "CREATE TABLE orders (city TEXT, item TEXT, price INTEGER)"
CITIES, ITEMS = ("Oslo", "Lima", "Pune", "Kyiv", "Cork"), ("tea", "rice", "soap", "ink")
ORDERS = [(CITIES[n % 5], ITEMS[n * n // 7 % 4], n * 37 % 90 + 1) for n in range(83)]
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
MOST_ROWS, MOST_INSTRUCTIONS, MOST_BYTES = 1000, 1_000_000, 100_000


def rows_of(query: str) -> list[Any]:
    """Each query gets a database of its own, which it can only read, and not for long."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(TABLE)
        database.executemany("INSERT INTO orders VALUES (?, ?, ?)", ORDERS)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: 1, MOST_INSTRUCTIONS)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_BYTES)
        try:
            return database.execute(query).fetchmany(MOST_ROWS)
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(str(error)) from error


def run_sql(query: str) -> list[Any]:
    """Run an SQLite query, and see its first rows."""
    return rows_of(query)[:5]


def same_rows(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    query, wanted = re.search(r"(?is)\bselect\b[^;`]*", read_reply(solution_str).content), rows_of(ground_truth)
    try:
        return float(query is not None and Counter(rows_of(query[0])) == Counter(wanted))
    except ToolError:
        return 0.0


TASKS = [
    {
        "question": f"{TABLE}\nReply with the query for {wanted} of the orders whose {column} is {value}.",
        "answer": f"SELECT {sql} FROM orders WHERE {column} = '{value}'",
    }
    for wanted, sql in [("the number", "COUNT(*)"), ("the total price", "SUM(price)"), ("the top price", "MAX(price)")]
    for column, values in [("city", CITIES), ("item", ITEMS)]
    for value in values
]


def main(settings: dict[str, Any]) -> Path:
    return train(settings, tasks=TASKS, tools=[run_sql], reward=same_rows)


if __name__ == "__main__":
    main({"data": {"train_batch_size": 4, "max_prompt_length": 1024, "max_response_length": 64}})
