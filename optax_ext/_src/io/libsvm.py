"""LIBSVM files as rows: `label index:value ...`, with `qid:` and `# comments` left out."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from optax_ext._src.io import cells
from optax_ext._src.io.chunks import Chunk, Places
from optax_ext._src.sparse.rows import RowError, SparseRows


def chunks(blocks: Iterable[tuple[int, bytes]], source: str, num_features: int) -> Iterator[Chunk]:
    for first_line, block in blocks:
        lines = pl.Series([block.decode()]).str.split("\n").explode()
        lines = lines.str.replace("#.*", "").str.replace_all("\t", " ").str.strip_chars()
        kept = (lines != "").arg_true()
        if len(kept):
            places = Places.of(f"{source}, line", first_line + kept.to_numpy().astype(np.int64))
            with places.in_errors():
                rows = _rows(lines.gather(kept).str.split(" "), num_features)
            yield Chunk(rows._hashed_into(num_features), places)


def _rows(words: pl.Series, num_features: int) -> SparseRows:
    y = cells.required_numbers(words.list.first(), "label")
    word, index = pl.col("word"), pl.col("index")
    entries = (
        pl.DataFrame({"word": words.list.slice(1)})
        .with_row_index("row")
        .explode("word")
        .filter(word != "", ~word.str.starts_with("qid:"))
        .with_columns(
            word.str.splitn(":", 2).struct.rename_fields(["index", "value"]).struct.unnest()
        )
        .with_columns(
            # 2³⁰ divides 10³⁰, so the last 30 digits fold an index of any size.
            (index.str.tail(30).cast(pl.Int128, strict=False) % num_features).cast(pl.Int32),
            pl.col("value").cast(pl.Float64, strict=False),
            is_digits=index.str.contains("^[0-9]+$"),
        )
    )
    malformed = entries.filter(~pl.col("is_digits") | pl.col("value").is_null())
    for row, given in malformed.select("row", "word").iter_rows():
        raise RowError(row, f"has {given[:60]!r}, which is not index:value with an index from 0")
    offsets = entries["row"].to_numpy().searchsorted(np.arange(len(words) + 1))
    indices, values = entries["index"].to_numpy(), entries["value"].to_numpy()
    return SparseRows._from_ragged(indices, values, offsets, y, None)
