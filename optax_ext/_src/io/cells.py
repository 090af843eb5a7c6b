"""A cell's text, number and hash, whichever program saved it.

Users' models are indexed by these hashes, so what is hashed here may never change.
"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import polars_hash

from optax_ext._src.sparse.rows import RowError

_NOT_A_NUMBER = ["", "NaN", "nan", "NAN"]
# Among categories these may be real names, such as Namibia's.
_NO_NUMBER = ["", "nan", "na", "n/a", "#n/a", "null", "none", r"\n"]


def _xxh3(text: pl.Expr, seed: int) -> pl.Expr:
    return polars_hash.NonCryptographicHashingNameSpace(text).xxh3_64(seed=seed)


def seeds(names: Sequence[str]) -> list[int]:
    """Each column's seed: the hash of its name."""
    frame = pl.DataFrame({"name": names}, {"name": pl.String})
    return frame.select(_xxh3(pl.col("name"), 0)).to_series().to_list()


def index(text: pl.Expr, seed: int, num_features: int) -> pl.Expr:
    """The feature's place in the table, or −1 for a null."""
    return (_xxh3(text, seed) % num_features).cast(pl.Int32).fill_null(-1)


def category(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """The text to hash, or null for a cell that is no feature."""
    text = column.cast(pl.String)
    if dtype.is_float():  # A large whole float prints with an exponent.
        whole = column.cast(pl.Float64).cast(pl.Int128, strict=False).cast(pl.String)
        text = pl.when(column == column.floor()).then(whole.fill_null(text)).otherwise(text)
    return text.map_batches(_unless_plain(_canonical), pl.String, is_elementwise=True)


def _canonical(text: pl.Series) -> pl.Series:
    text = text.str.strip_chars().str.normalize("NFC").str.replace(r"^(-?[0-9]+)\.0+$", "$1")
    booleans = {spelt: word for word in ("true", "false") for spelt in (word.title(), word.upper())}
    return text.replace(dict.fromkeys(_NOT_A_NUMBER) | booleans)


def _unless_plain(clean: Callable[[pl.Series], pl.Series]) -> Callable[[pl.Series], pl.Series]:
    """Most columns of a log need no cleaning, and finding that out is much quicker."""

    def cleaned(text: pl.Series) -> pl.Series:
        joined = "\n" + text.str.join("\n") + "\n"
        suspect = r"[^!-~\n]|\.0|\n(?:|NaN|nan|NAN|True|TRUE|False|FALSE)\n"
        return clean(text) if joined.str.contains(suspect).item() else text

    return cleaned


def numbers(column: pl.Series, what: str) -> np.ndarray:
    """The column as floats, with NaN for a missing cell. `what` names a cell in an error."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy()
    text = column.cast(pl.String)
    parsed = text.cast(pl.Float64, strict=False)
    if parsed.null_count() > text.null_count():
        word = text.str.strip_chars().str.to_lowercase()
        word = word.replace(dict.fromkeys(_NO_NUMBER) | {"true": "1", "false": "0"})
        parsed = word.cast(pl.Float64, strict=False)
        for row in (parsed.is_null() & word.is_not_null()).arg_true():
            fault = f"has {text[row][:60]!r} as {what}, which is not a number such as -1234.5"
            raise RowError(row, fault)
    return parsed.to_numpy()


def required_numbers(column: pl.Series, what: str) -> np.ndarray:
    parsed = numbers(column, f"its {what}")
    for row in np.flatnonzero(np.isnan(parsed)).tolist():
        raise RowError(row, f"has no {what}: the cell is empty, NaN or marked as missing")
    return parsed
