"""The most that a file may hold. Each limit is far above real use, and bounds memory or time."""

import numpy as np

from optax_ext._src.sparse.rows import refuse

LINE_CHARACTERS = 2**24
ROW_FEATURES = 2**21
COLUMNS = 2**17


def check_row_features(counts: np.ndarray) -> None:
    fault = f"has {{}} features, above the limit of {ROW_FEATURES:,} in a row"
    refuse(counts > ROW_FEATURES, counts, fault)


def check_columns(width: int, source: str) -> None:
    if width > COLUMNS:
        raise ValueError(
            f"{source} has {width:,} columns, above the limit of {COLUMNS:,}. Rows so wide are "
            "better written in LIBSVM's or Vowpal Wabbit's format."
        )
