"""Features as 64-bit hashes, with their crosses and logarithmic buckets.

Users' models are indexed by these hashes, so what is computed here may never change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import polars_hash

from optax_ext._src.scoring.hashes import mix64

_POWERS = range(-1074, 1024)  # Of every float64.
_BUCKET_TEXTS = pl.Series(["0", *(f"{sign}2^{power}" for sign in ("", "-") for power in _POWERS)])


class HashedFeatures(NamedTuple):
    """Features of one column, namespace or cross."""

    hashes: np.ndarray  # The low bits are a feature's index in the table.
    values: np.ndarray | None  # None where every value is 1.
    names: Callable[[np.ndarray], pl.Series]  # Spells out the features at these positions.
    present: np.ndarray | None = None  # None where all are.

    def take(self, positions: np.ndarray) -> "HashedFeatures":
        values = None if self.values is None else self.values[positions]
        return HashedFeatures(
            self.hashes[positions], values, lambda selected: self.names(positions[selected])
        )

    def indices(self, num_features: int, out: np.ndarray | None = None) -> np.ndarray:
        """Returns each feature's index in the table, or −1 for one that is absent."""
        indices = np.empty(len(self.hashes), np.int32) if out is None else out
        indices[:] = self.hashes
        indices &= num_features - 1
        if self.present is not None:
            indices |= self.present.view(np.int8) - 1
        return indices


def xxh3(text: pl.Expr, seed: int = 0) -> pl.Expr:
    return polars_hash.NonCryptographicHashingNameSpace(text).xxh3_64(seed=seed)


def hashes_of(texts: pl.Series, seed: int = 0) -> np.ndarray:
    return texts.to_frame("text").select(xxh3(pl.first(), seed)).to_series().to_numpy()


def cross_features(terms: Sequence[HashedFeatures]) -> HashedFeatures:
    """Returns the elementwise cross. Its hash is a sum, so the order of the terms is immaterial."""

    def reduce(operation: np.ufunc, arrays: list[np.ndarray | None]) -> np.ndarray | None:
        given = [array for array in arrays if array is not None]
        return functools.reduce(operation, given) if given else None

    def names(selected: np.ndarray) -> pl.Series:
        return functools.reduce(
            lambda a, b: a + " * " + b, (term.names(selected) for term in terms)
        )

    with np.errstate(over="ignore", invalid="ignore"):  # Refused later, with the line.
        values = reduce(np.multiply, [term.values for term in terms])
    hashes = mix64(functools.reduce(np.add, (mix64(term.hashes) for term in terms)))
    return HashedFeatures(
        hashes, values, names, reduce(np.logical_and, [term.present for term in terms])
    )


@functools.lru_cache(256)
def _bucket_hashes(seed: int) -> np.ndarray:
    return hashes_of(_BUCKET_TEXTS, seed)


def bucketize(numbers: np.ndarray, name: str, seed: int) -> HashedFeatures:
    """Returns a feature for each number: its sign and the power of two at or below it.

    The numbers are finite, or NaN for a missing cell.
    """
    present = ~np.isnan(numbers)
    powers = np.frexp(numbers)[1] - 1
    buckets = 1 + powers - _POWERS.start + len(_POWERS) * (numbers < 0)
    buckets *= present & (numbers != 0)

    def names(positions: np.ndarray) -> pl.Series:
        distinct, inverse = np.unique(buckets[positions], return_inverse=True)
        labels = pl.Series([name + _interval_name(bucket) for bucket in distinct], dtype=pl.String)
        return labels.gather(inverse)

    return HashedFeatures(_bucket_hashes(seed)[buckets], None, names, present)


def _interval_name(bucket: int) -> str:
    if bucket == 0:
        return "=0"
    is_negative, power = divmod(int(bucket) - 1, len(_POWERS))
    low = 2.0 ** _POWERS[power]
    near, far = f"{low:.10g}", f"{2 * low:.10g}"
    return f" in (-{far}, -{near}]" if is_negative else f" in [{near}, {far})"
