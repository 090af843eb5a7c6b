"""The sparse saddle-point factor, against NumPy's eigenvalues and dense solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ext._src.core.sparse_matrix import SparseMatrix
from optax_ext._src.linalg.saddle_point import System, analyse

SIZE, COUNT = 40, 20
OFFSETS = np.arange(SIZE)[None] - np.arange(SIZE)[:, None]
# A band, with a last variable and a last constraint that touch all the others.
HESSIAN = np.pad(np.abs(OFFSETS[1:, 1:]) <= 1, (0, 1), constant_values=True)
JACOBIAN = np.pad(np.abs(OFFSETS[: 2 * COUNT - 2 : 2, :-1] - 1) <= 2, (0, 1), constant_values=True)
IS_DENSE = np.isin(np.arange(SIZE + COUNT), [SIZE - 1, SIZE + COUNT - 1])

pytestmark = pytest.mark.usefixtures("x64")


def stored(mask, matrix):
    rows, columns = np.nonzero(mask)
    offsets = np.searchsorted(rows, np.arange(len(mask) + 1))
    return SparseMatrix(matrix[mask], rows, columns, offsets, mask.shape)


@jax.jit
def solved(system, b):
    factor = system.factorize(jnp.ones(SIZE))
    solution = jnp.concatenate(system.solve(factor, b[:SIZE], b[SIZE:]))
    return solution, factor.num_positive, factor.num_zero


def check(hessian, jacobian, D, random):
    """Returns the number of zero eigenvalues, once the inertia and a solution have been checked."""
    blocks = stored(HESSIAN, hessian), stored(JACOBIAN, jacobian)
    matrix = np.block([[hessian, jacobian.T], [jacobian, -np.diag(D)]])
    b = matrix @ random.normal(size=len(matrix))
    x, num_positive, num_zero = solved(System(analyse(*blocks, IS_DENSE), *blocks, D), b)
    assert (np.abs(matrix @ x - b) <= 1e-9 * np.abs(matrix).sum(axis=1)).all()
    scales = np.abs(matrix).max(axis=1) ** -0.5
    values = np.linalg.eigvalsh(matrix * scales * scales[:, None])
    assert (num_positive, num_zero) == ((values > 1e-12).sum(), (np.abs(values) <= 1e-12).sum())
    return num_zero


def test_indefinite_systems_with_zeros_on_the_diagonal_and_a_barriers_weights():
    random = np.random.default_rng(0)
    for _ in range(50):
        hessian = np.triu(random.normal(size=HESSIAN.shape) * HESSIAN, 1)
        diagonal = random.choice([0, 0, -1, 3, 1e10], SIZE)
        D = random.choice([0, 0, 1e-12, 1, 1e10], COUNT)
        jacobian = random.normal(size=JACOBIAN.shape) * JACOBIAN
        check(hessian + hessian.T + np.diag(diagonal), jacobian, D, random)


def test_a_dependent_row_is_dropped():
    random = np.random.default_rng(1)
    jacobian = random.normal(size=JACOBIAN.shape) * JACOBIAN
    jacobian[4] *= JACOBIAN[5]
    jacobian[5] = -jacobian[4] / 3
    assert check(np.eye(SIZE), jacobian, np.zeros(COUNT), random) == 1


def test_a_singular_band_that_only_the_dense_row_pins_down():
    differences = np.diff(np.eye(SIZE), axis=0)
    jacobian = np.zeros(JACOBIAN.shape)
    jacobian[-1] = 1
    D = np.append(np.ones(COUNT - 1), 0)
    assert check(differences.T @ differences, jacobian, D, np.random.default_rng(2)) == 0
