"""The order of elimination and the pattern of a sparse LDLᵀ factor, found on the host.

The symbolic factorisation follows the elimination tree (Davis, Direct Methods for Sparse Linear
Systems, 2006, chapter 4).
"""

from typing import Any, NamedTuple

import numpy as np

from optax_ext._src.tracing.sparsity.index_sets import TooDense

# Our own. A factorisation of this many multiplications takes some seconds as a scalar loop.
MAX_MULTIPLICATIONS = 2 * 10**9
MAX_FACTOR_ENTRIES = 2 * 10**7


class Pattern(NamedTuple):
    """Of L, by columns, in the order of elimination. Each column starts with its diagonal."""

    order: Any  # The unknown that is eliminated at each step.
    steps: Any  # Its inverse.
    rows: Any  # Of each entry.
    columns: Any
    column_offsets: Any
    by_row: Any  # The entries again, sorted by row, in which each row ends with its diagonal.
    row_offsets: Any


def adjacency(size: int, rows: np.ndarray, columns: np.ndarray) -> Any:
    """Returns the graph of a symmetric matrix with these entries and a diagonal, as SciPy's CSR."""
    import scipy.sparse

    graph = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return (graph + graph.T + scipy.sparse.eye_array(size, dtype=bool)).tocsr()


def minimum_degree(graph: Any) -> np.ndarray:
    """Returns the step at which each unknown is eliminated."""
    import scipy.sparse
    import scipy.sparse.linalg

    dominant = scipy.sparse.diags_array(np.diff(graph.indptr) + 1.0) + graph
    # SciPy gives SuperLU's minimum degree ordering only with a factor, so that one is kept empty.
    options = {"drop_tol": 1.0, "fill_factor": 1, "permc_spec": "MMD_AT_PLUS_A"}
    return scipy.sparse.linalg.spilu(
        dominant.tocsc(), diag_pivot_thresh=0, options={"SymmetricMode": True}, **options
    ).perm_c.astype(np.int64)


def narrow_band(graph: Any) -> np.ndarray:
    """As `minimum_degree`, by the reverse Cuthill-McKee method, which suits a long thin graph."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    return np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True))


def analyse(
    size: int, rows: np.ndarray, columns: np.ndarray, steps: np.ndarray | None = None
) -> tuple[Pattern, np.ndarray]:
    """Returns the pattern for a symmetric matrix with these entries, and each one's place in it.

    `steps` is the order of elimination, if that is not to be `minimum_degree`.
    """
    import scipy.sparse

    graph = adjacency(size, rows, columns)
    steps = minimum_degree(graph) if steps is None else steps
    order = np.argsort(steps)
    filled = _filled(scipy.sparse.tril(graph[order][:, order], format="csc"))

    lengths = np.array([len(column) for column in filled])
    factor_rows, factor_columns = np.concatenate(filled), np.repeat(np.arange(size), lengths)
    pattern = Pattern(
        order=order,
        steps=steps,
        rows=factor_rows,
        columns=factor_columns,
        column_offsets=np.append(0, lengths.cumsum()),
        by_row=np.argsort(factor_rows, kind="stable"),
        row_offsets=np.append(0, np.bincount(factor_rows).cumsum()),
    )
    first, last = np.sort([steps[rows], steps[columns]], axis=0)
    places = np.searchsorted(factor_columns * size + factor_rows, first * size + last)
    return Pattern(*(part.astype(np.int32) for part in pattern)), places.astype(np.int32)


def _filled(lower: Any) -> list[np.ndarray]:
    """Returns each column's rows: its own, and those that its children in the tree hand up."""
    columns = np.split(lower.indices, lower.indptr[1:-1])
    inherited: list[list[np.ndarray]] = [[] for _ in columns]
    num_entries = num_multiplications = 0
    for step, given in enumerate(columns):
        columns[step] = column = np.unique(np.concatenate([given, *inherited[step]]))
        if len(column) > 1:
            inherited[column[1]].append(column[1:])
        num_entries += len(column)
        num_multiplications += len(column) ** 2 // 2
        if num_entries > MAX_FACTOR_ENTRIES or num_multiplications > MAX_MULTIPLICATIONS:
            raise TooDense
    return columns
