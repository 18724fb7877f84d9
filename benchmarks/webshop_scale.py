"""Building and serving a shop of the small catalogue's products, repeated under new ASINs.

SOURCE is a folder with items_shuffle_1000.json and items_ins_v2_1000.json.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import psutil

from agent_r1.data.tables import read_rows
from agent_r1.services.http import ServiceClient
from agent_r1.services.managed import Service, running_services, services_stopped_afterwards
from benchmarks.common import print_table
from recipes.webshop.data_preprocess.raw import find_raw_files

SHOPPERS = 64
VISITS_EACH = 8


def repeat_catalogue(source: Path, count: int, folder: Path) -> None:
    """Each copy has its attributes, and only the first its instruction."""
    raw = find_raw_files(source)
    products = [row for _, row in read_rows(raw.catalogue, ())]
    known = json.loads(raw.attributes.read_bytes())
    with (folder / "items_shuffle.json").open("w") as items, (folder / "items_ins_v2.json").open("w") as attributes:
        for number, product in enumerate(islice(cycle(products), count)):
            asin, entry = product["asin"], known[product["asin"]]
            if number >= len(products):
                asin, entry = f"C{number:09d}", {"attributes": entry["attributes"]}
            items.write(("," if number else "[") + json.dumps(product | {"asin": asin}))
            attributes.write(("," if number else "{") + json.dumps({asin: entry})[1:-1])
        items.write("]")
        attributes.write("}")


def measure_build(source: Path, shop: Path) -> dict[str, str]:
    command = [sys.executable, "-m", "recipes.webshop.data_preprocess.process_webshop", "--goals", "synthetic"]
    started = time.monotonic()
    process = subprocess.Popen([*command, "--source", source, "--local_save_dir", shop], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The build failed.")
    return {
        "Build, s": f"{time.monotonic() - started:.1f}",
        "Build, CPU s": f"{usage.ru_utime + usage.ru_stime:.1f}",
        "Build, peak MB": f"{usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e6:.0f}",
        "On disk, MB": f"{sum(path.stat().st_size for path in shop.rglob('*')) / 1e6:.0f}",
    }


async def visit(client: ServiceClient, goal_index: int, waits: list[float]) -> None:
    """Search for the whole instruction, turn a page and back, open a product, read about it, and buy it."""
    reply = await client.post("reset", {"goal_index": goal_index})
    plan = [f"search[{reply['info']['instruction']}]", "click[Next >]", "click[< Prev]", None]
    for action in [*plan, "click[Features]", "click[< Prev]", "click[Buy Now]"]:
        body = {"env_state": reply["env_state"], "action": action or reply["info"]["available_actions"][0]}
        started = time.monotonic()
        reply = await client.post("step", body | {"goal_index": goal_index})
        waits.append(time.monotonic() - started)
        if "error" in reply["info"]:
            raise RuntimeError(f"{body} gave {reply}")


async def crowd(client: ServiceClient, waits: list[float]) -> int:
    """The number of visits that failed."""
    turns = asyncio.Semaphore(SHOPPERS)

    async def in_turn(goal_index: int) -> None:
        async with turns:
            await visit(client, goal_index, waits)

    outcomes = await asyncio.gather(*map(in_turn, range(SHOPPERS * VISITS_EACH)), return_exceptions=True)
    return sum(outcome is not None for outcome in outcomes)


@services_stopped_afterwards()
def measure_server(shop: Path) -> dict[str, str]:
    started = time.monotonic()
    # One attempt: a retry would hide an error.
    client = Service("WebShop", "recipes.webshop.env.server:create_app", {"data_dir": str(shop)}, attempts=1).connect()
    ready, server = time.monotonic(), psutil.Process(running_services()["WebShop"])
    cpu_before = sum(server.cpu_times()[:2])
    waits: list[float] = []
    errors = asyncio.run(crowd(client, waits))
    return {
        "Server's start, s": f"{ready - started:.1f}",
        f"Steps per second, {SHOPPERS} shoppers": f"{len(waits) / (time.monotonic() - ready):.0f}",
        "Server's CPU per step, ms": f"{1000 * (sum(server.cpu_times()[:2]) - cpu_before) / len(waits):.1f}",
        "Wait for a step, 99th percentile, ms": f"{1000 * quantiles(waits, n=100)[-1]:.0f}",
        "Failed visits": f"{errors} of {SHOPPERS * VISITS_EACH}",
        "Server's memory, MB": f"{server.memory_info().rss / 1e6:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--products", type=int, nargs="+", default=[20_000, 200_000])
    args = parser.parse_args()
    columns = []
    for count in args.products:
        with TemporaryDirectory() as name:
            folder = Path(name)
            repeat_catalogue(args.source, count, folder)
            columns.append(measure_build(folder, folder / "shop") | measure_server(folder / "shop"))
    rows = [[key, *(column[key] for column in columns)] for key in columns[0]]
    print_table(["Products", *(f"{count:,}" for count in args.products)], rows)


if __name__ == "__main__":
    main()
