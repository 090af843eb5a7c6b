"""Helpers for the tests of `ox.io`."""

import itertools
from unittest import mock

from optax_ext._src.io import text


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
