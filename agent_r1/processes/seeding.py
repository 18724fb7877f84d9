"""Seeding the global random generators, from which users' code may draw."""

import random
import sys

import numpy as np


def seed_globals(seed: str) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    if torch := sys.modules.get("torch"):
        # Not torch.manual_seed, which takes longer than a whole call of a worker.
        torch.default_generator.manual_seed(number := random.getrandbits(32))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(number)
