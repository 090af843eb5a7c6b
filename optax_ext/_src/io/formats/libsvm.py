"""LIBSVM files as rows: `label index:value ...`, with `qid:` and `# comments` left out."""

import numpy as np
import polars as pl

from optax_ext._src.io import limits
from optax_ext._src.io.chunks import Chunk, LazyChunks
from optax_ext._src.io.features import labels
from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.features.spec import Features
from optax_ext._src.io.formats import tokens
from optax_ext._src.sparse import internal


def chunks(
    block: bytes, source: str, first_line: int, mode: ReadMode, features: Features
) -> LazyChunks:
    num_features = features.num_features
    text = pl.Series([block.replace(b"\t", b" ")]).cast(pl.String)
    text = text.str.replace_all("#.*", "") if b"#" in block else text
    lines, locations = tokens.lines_of(text, source, first_line)
    if not len(lines):
        return
    with locations.annotate_errors():
        firsts, lines = _labels_and_rest(lines.str.strip_chars_end(), mode, features)
        entries, offsets = tokens.split(lines)
        if b"qid:" in block:
            entries, offsets = tokens.drop(entries, offsets, entries.str.starts_with("qid:"))
        limits.check_row_features(np.diff(offsets))
        term = _parse_entries(entries, offsets)
        csr = internal.CSR(term.indices(num_features), term.values, offsets)
        rows = internal.mark_hashed(internal.from_csr(csr, None), num_features)
    cells = None if mode is ReadMode.PREDICT else labels.LabelCells.of(firsts)
    yield Chunk(rows, locations, [term], labels=cells)


def _labels_and_rest(
    lines: pl.Series, mode: ReadMode, features: Features
) -> tuple[pl.Series, pl.Series]:
    firsts, rest = lines.str.splitn(" ", 2).struct.unnest()
    if mode is ReadMode.PREDICT:  # A line may then start with a feature.
        unlabelled = firsts.str.contains(":", literal=True)
        labels.check_unused(firsts.set(unlabelled, ""), features)
        rest = lines.zip_with(unlabelled, rest)
    else:
        tokens.check_single_labels(firsts)
    return firsts, rest.fill_null("")


def _parse_entries(entries: pl.Series, offsets: np.ndarray) -> HashedFeatures:
    names, texts = entries.str.splitn(":", 2).struct.unnest()
    numbers, values = tokens.fold_indices(names), texts.cast(pl.Float64, strict=False)
    is_malformed = numbers.is_null() | values.is_null()
    tokens.reject(is_malformed, entries, offsets, "which is not index:value with an index from 0")
    return HashedFeatures(numbers.to_numpy(), values.to_numpy(), names.gather)
