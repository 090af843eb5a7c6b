"""The most that a file may hold. Each limit is far above real use, and bounds memory or time."""

import numpy as np

from optax_ext._src.scoring.hashes import MAX_ROW_FEATURES
from optax_ext._src.sparse.rows import reject_rows

MAX_LINE_CHARACTERS = 2**24
MAX_COLUMNS = 2**17


def check_row_features(counts: np.ndarray) -> None:
    fault = f"has {{}} features, above the limit of {MAX_ROW_FEATURES:,} in a row"
    reject_rows(counts > MAX_ROW_FEATURES, counts, fault)


def check_columns(width: int, source: str) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(
            f"{source} has {width:,} columns, above the limit of {MAX_COLUMNS:,}. Rows so wide are "
            "better written in LIBSVM's or Vowpal Wabbit's format."
        )
