"""Helpers for the tests of `ox.io`."""

import itertools
from unittest import mock

import numpy as np
import polars as pl
import xxhash

from optax_ext._src.io import text


def xxh3(text, seed=0):
    return xxhash.xxh3_64_intdigest(text.encode(), seed)


def index(name, cell, bits=20):
    return xxh3(cell, xxh3(name)) % 2**bits


def mixed(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def cross(*hashes):
    return mixed(sum(map(mixed, hashes)) % 2**64)


def small_blocks(characters):
    return mock.patch.object(text, "BLOCK_BYTES", characters)


def entries(chunks):
    """Each row as `(label, {index: value})`."""
    return [
        (
            None if rows.y is None else rows.y[row],
            {
                rows._indices[at]: 1 if rows._values is None else rows._values[at]
                for at in range(*ends)
            },
        )
        for rows in chunks
        for row, ends in enumerate(itertools.pairwise(rows._offsets))
    ]


def clicks(num_rows=200, seed=0):
    """A log with every kind of column, in which the site and the count tell something."""
    random = np.random.default_rng(seed)
    site, count = random.integers(6, size=num_rows), random.geometric(0.05, num_rows) - 1
    columns = {
        "id": np.arange(num_rows),
        "click": (random.logistic(size=num_rows) + 1.5 * (site - 2.5) > np.log1p(count) - 2) * 1,
        "site": [f"s{own}" for own in site],
        "hour": pl.Series(random.integers(5, size=num_rows)).replace(0, None),
        "price": random.normal(size=num_rows).round(2),
        "count": count,
        "w": random.integers(1, 4, num_rows) / 2,
    }
    return pl.DataFrame(columns)


COLUMNS = {
    "label": "click",
    "weight": "w",
    "ignore": "id",
    "numeric": "price",
    "bucket": "count",
    "cross": "site:hour",
    "bits": 12,
}
