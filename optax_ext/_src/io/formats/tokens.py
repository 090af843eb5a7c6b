"""Tokenising for the two formats of `name:value` tokens: LIBSVM's and Vowpal Wabbit's."""

import numpy as np
import polars as pl

from optax_ext._src.io.chunks import SourceLocations
from optax_ext._src.io.features import cells
from optax_ext._src.scoring.hashes import MAX_TABLE_SIZE
from optax_ext._src.sparse.rows import RowError

BLOCK_BYTES = 2**22  # Tokens take many times their text, and are scanned many times.
_DECIDING_DIGITS = 30  # 2³⁰ divides 10³⁰, so only a number's last 30 digits decide its index.
_UINT64_DIGITS = 20


def lines_of(text: pl.Series, source: str, first_line: int) -> tuple[pl.Series, SourceLocations]:
    """Returns the lines that are not blank, and their locations."""
    lines = text.str.split("\n").explode().str.strip_chars_start()
    kept = (lines != "").arg_true()
    locations = SourceLocations.of(f"{source}, line", first_line + kept.to_numpy().astype(np.int64))
    return lines.gather(kept), locations


def split(lines: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Returns every token, and the offset of each line's first."""
    lists = lines.str.split(" ")
    offsets = np.concatenate([[0], lists.list.len().to_numpy().cumsum(dtype=np.int64)])
    tokens = lists.explode()
    return drop(tokens, offsets, tokens == "")


def drop(
    tokens: pl.Series, offsets: np.ndarray, dropped: pl.Series
) -> tuple[pl.Series, np.ndarray]:
    if not dropped.any():
        return tokens, offsets
    return tokens.filter(~dropped), offsets - dropped.arg_true().to_numpy().searchsorted(offsets)


def fold_indices(names: pl.Series) -> pl.Series:
    """Returns each name of digits modulo 2³⁰, and null for any other."""
    numbers = names.cast(pl.UInt64, strict=False) % MAX_TABLE_SIZE
    # The cast takes a plus sign and fails on 21 digits. Both are rare, and a pattern is slow.
    unusual = (names.str.starts_with("+") | (names.str.len_bytes() >= _UINT64_DIGITS)).arg_true()
    if len(unusual):
        digits = names.gather(unusual).str.extract("^([0-9]+)$").str.tail(_DECIDING_DIGITS)
        numbers.scatter(
            unusual, pl.select(pl.lit(digits).cast(pl.Int128) % MAX_TABLE_SIZE).to_series()
        )
    return numbers


def check_single_labels(labels: pl.Series) -> None:
    for row in labels.str.contains("[,:]").arg_true():
        label = cells.quoted(labels, row)
        raise RowError(row, f"has {label} as its label, which is a feature or several labels")


def reject(bad: pl.Series, tokens: pl.Series, offsets: np.ndarray, reason: str) -> None:
    """Raises for the first bad token, which it quotes."""
    for position in bad.arg_true()[:1]:
        row = int(offsets.searchsorted(position, "right")) - 1
        raise RowError(row, f"has {cells.quoted(tokens, position)}, {reason}")
