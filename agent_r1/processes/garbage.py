"""Reducing the time spent in garbage collection, most of which goes to what torch and transformers hold."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

USUAL_THRESHOLD, WHILE_STARTING = 700, 50_000


def collect_seldom() -> None:
    """Make garbage collection rare while a process of our own starts. Its imports then take a sixth less time."""
    gc.set_threshold(WHILE_STARTING)


@contextmanager
def libraries_left_uncollected() -> Iterator[None]:
    """Exempt all existing objects from garbage collection, or each full one would cost training a quarter second."""
    threshold, *_ = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(min(threshold, USUAL_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(threshold)
        gc.unfreeze()
