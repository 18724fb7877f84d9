"""Sparing the garbage collector's time, most of which goes to what torch and transformers hold."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

USUAL_THRESHOLD, WHILE_STARTING = 700, 50_000


def collect_seldom() -> None:
    """For the start of a process of our own. Its imports then take a sixth less time."""
    gc.set_threshold(WHILE_STARTING)


@contextmanager
def libraries_left_uncollected() -> Iterator[None]:
    """For training. Each full collection would otherwise take a quarter of a second."""
    threshold, *_ = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(min(threshold, USUAL_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(threshold)
        gc.unfreeze()
