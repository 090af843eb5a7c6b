"""Groups a sparse matrix's columns, so that one product gives all the columns of a group.

The method is that of Curtis, Powell and Reid, On the Estimation of Sparse Jacobian Matrices, 1974.
"""

from typing import Any

import numpy as np


def colour_columns(matrix: Any) -> np.ndarray:
    """Returns a colour for each column of a SciPy matrix. No row has two entries of one colour."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    colours = np.zeros(matrix.shape[1], np.int64)
    if not matrix.nnz:
        return colours
    matrix = matrix.tocsc()
    # Greedy colouring needs fewest colours along a band, and the user's order may be any.
    order = reverse_cuthill_mckee((matrix.T @ matrix).tocsr(), symmetric_mode=True)
    offsets, rows = matrix.indptr.tolist(), matrix.indices.tolist()
    taken = [0] * matrix.shape[0]  # A bit for each colour that the row has.
    for column in order.tolist():
        entries, used = rows[offsets[column] : offsets[column + 1]], 0
        for row in entries:
            used |= taken[row]
        lowest_free = ~used & (used + 1)
        for row in entries:
            taken[row] |= lowest_free
        colours[column] = lowest_free.bit_length() - 1
    return colours
