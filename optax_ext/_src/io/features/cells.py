"""A cell's text and number, whichever program saved it.

The text is what gets hashed, so it may never change.
"""

import numpy as np
import polars as pl

from optax_ext._src.io import byte_scan
from optax_ext._src.scoring import spelling, words
from optax_ext._src.scoring.spelling import CANONICAL_SPELLINGS

_START, _END = r"(?:^|\x00)", r"(?:\x00|$)"
# Matches cells, joined by zero bytes, of which `_normalize` may change one.
_MAY_NEED_NORMALIZING = (
    rf"[^ -~\x00]|{_START} |(?: |\.0+|[eE][+-][0-9]+){_END}"
    rf"|{_START}(?:{'|'.join(CANONICAL_SPELLINGS)}){_END}"
)


def are_clean(records: bytes, separator: str) -> bool:
    """Returns True only if no cell of this CSV text needs `categories`, in a tenth of its time."""
    rare = set('"\0\t\v\f') - {separator}
    present = byte_scan.characters_in(
        records, {*rare, *" .+-", *(word[0] for word in CANONICAL_SPELLINGS)}
    )
    if present & rare or not byte_scan.is_ascii(records) or records.startswith((b" ", b"-0")):
        return False
    edge = rf"[\x{ord(separator):02x}\n]"
    # Each starts with a few fixed bytes, which lets the search skip along. It is searched for
    # only if the text has the byte beside it.
    patterns = [
        (" ", f" {edge}|{edge} "),
        (".", rf"\.0+{edge}"),
        ("+", rf"[eE]\+[0-9]+{edge}"),
        *((word[0], word) for word in CANONICAL_SPELLINGS if word.isalpha()),
    ]
    needed = [pattern for byte, pattern in patterns if byte in present]
    if "-" in present and (needed or _may_follow_a_minus(records)):
        needed += [f"[eE]-[0-9]+{edge}", f"{edge}-0{edge}"]
    return not (needed and pl.Series([records]).cast(pl.String).str.contains("|".join(needed))[0])


def _may_follow_a_minus(records: bytes) -> bool:
    """Returns whether `e-` or `-0` occurs. Logs are full of −1, and this spares them the search."""
    data = np.frombuffer(records, np.uint8)
    signs = byte_scan.BytePositions(records, ord("-")).positions()
    return bool(((data[signs - 1] | 32 == ord("e")) | (data[signs + 1] == ord("0"))).any())


def categories(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the text to hash, which is empty for a cell that is no feature."""
    texts = frame.select(
        _text(pl.nth(position), dtype) for position, dtype in enumerate(frame.dtypes)
    )
    # Cleaning costs 20 times the hash, so it is spent on the distinct cells of suspect columns.
    suspect = texts.select(
        pl.nth(position).str.join("\0").str.contains(_MAY_NEED_NORMALIZING)
        for position, dtype in enumerate(frame.dtypes)
        if not dtype.is_integer()
    )
    return texts.with_columns(_normalize(texts[flag.name]) for flag in suspect if flag.item())


def _text(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    text = column.cast(pl.String).fill_null("")
    return text.str.replace("e([0-9])", "e+$1") if dtype.is_float() else text


def _normalize(text: pl.Series) -> pl.Series:
    distinct = text.unique()
    clean = distinct.str.strip_chars().str.normalize("NFC")
    scientific = clean.filter(clean.str.contains(spelling.SCIENTIFIC)).unique()
    written_out = pl.Series(map(spelling.written_out, scientific), dtype=pl.String)
    clean = clean.replace(scientific, written_out).str.replace(spelling.WHOLE_DECIMAL, "$1")
    return text.replace(distinct, clean.replace(CANONICAL_SPELLINGS))


def words_of(texts: pl.Series) -> pl.Series:
    """Returns a list of each text's words. Polars takes the ASCII ones, at many times the speed."""
    is_ascii = texts.str.len_bytes() == texts.str.len_chars()
    found = texts.set(~is_ascii, "").str.to_lowercase().str.extract_all(words.ASCII_WORD)
    found = found.list.unique(maintain_order=True)
    if is_ascii.all():
        return found
    others = (~is_ascii).arg_true()
    joined = [" ".join(words.words(text)) for text in texts.gather(others)]
    spaced = texts.clear(len(texts)).scatter(others, pl.Series(joined, dtype=pl.String))
    return found.zip_with(is_ascii, spaced.str.extract_all("[^ ]+"))


def quoted(column: pl.Series, row: int) -> str:
    return repr((column.cast(pl.String)[row] or "")[: spelling.MAX_QUOTED_CHARACTERS])
