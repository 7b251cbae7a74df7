"""Random streams keyed by labels, so that adding a trait or a step changes no other stream."""

import hashlib

import numpy as np


def create_random_stream(seed: int, *labels: str | int) -> np.random.Generator:
    """Return the generator for `seed` and `labels`. Renaming a label changes the results."""
    digest = hashlib.sha256("\0".join(map(str, (seed, *labels))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16], "little"))
