"""The hashes of docs/files.md, for one feature at a time. They may never change."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

NAMESPACE_SEED = 1  # Not a name's, or `|a b` and `|b a` would be one feature.
MAX_TABLE_SIZE = 2**30
MAX_ROW_FEATURES = 2**21  # Far above real use. It bounds a row's memory and time.
_UINT64 = 2**64 - 1
Feature = tuple[int, float]  # Its hash and its value.
Hashes = TypeVar("Hashes", int, Any)


def mix64(hashes: Hashes) -> Hashes:
    """Applies SplitMix64's finaliser (Steele, Lea and Flood, 2014, with Stafford's constants).

    It takes an integer below 2⁶⁴, or an array of uint64.
    """
    hashes = (hashes ^ hashes >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    hashes = (hashes ^ hashes >> 27) * 0x94D049BB133111EB & _UINT64
    return hashes ^ hashes >> 31


def bucket_text(number: float) -> str:
    """Returns the power of two at or below a finite number's size, with its sign."""
    return f"{'-' * (number < 0)}2^{math.frexp(number)[1] - 1}" if number else "0"


def cross(names: Sequence[str], groups: Mapping[str, list[Feature]]) -> Iterator[Feature]:
    """Yields every combination of one feature a group. Within one, order does not count."""
    counts = collections.Counter(names).items()
    size = math.prod(math.comb(len(groups[name]) + times - 1, times) for name, times in counts)
    if size > MAX_ROW_FEATURES:
        raise ValueError(f"A cross has {size:,} features, above the limit of {MAX_ROW_FEATURES:,}.")
    if not size:
        return
    choices = (
        itertools.combinations_with_replacement(groups[name], times) for name, times in counts
    )
    for choice in itertools.product(*choices):
        total, product = 0, 1.0
        for part, value in itertools.chain(*choice):
            total += mix64(part & _UINT64)
            product *= value
        yield mix64(total & _UINT64), product
