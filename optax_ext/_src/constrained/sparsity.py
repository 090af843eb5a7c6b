"""The Hessian of the Lagrangian and the Jacobian as sparse matrices, from a few products.

One function multiplies by the whole KKT matrix: it is the derivative of the Lagrangian's gradient
in the parameters and the multipliers together. A product along parameters of one colour gives their
columns of the Hessian, and one along multipliers gives their rows of the Jacobian. A dense row or
column has a colour of its own, and symmetry gives its other half.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.constrained.problem import Problem, ValueFn
from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.sparse_matrix import SparseMatrix, Sparsity
from optax_ext._src.linalg import matrices, saddle_point, sparse_ordering
from optax_ext._src.linalg.colouring import colour_columns
from optax_ext._src.linalg.symmetric_indefinite import MAX_ELIMINATED
from optax_ext._src.termination.derivatives import MAX_BATCH_ENTRIES
from optax_ext._src.tracing.sparsity import detection
from optax_ext._src.tracing.sparsity.detection import Entries
from optax_ext._src.tracing.sparsity.index_sets import TooDense, distinct
from optax_ext._src.tracing.widening import Function
from optax_ext._src.types import PyTree

MAX_DENSE_ROWS = 5_000  # The side of the KKT matrix, whose eigenvalues take most of a minute there.
MAX_ENTRIES = 10**8  # Of a dense Jacobian, or of the products that give a sparse one.
# Our own. A dense factor can pivot, so a sparse one must save this factor of the multiplications.
MIN_SAVING = 10
NUM_HINT_PROBES = 3  # See `Structure._probes`.
Evaluate: TypeAlias = Callable[[Array], tuple[Array, Array]]  # f and c, of one vector.


def num_kept_rows(num_params: int, is_ineq: np.ndarray) -> int:
    """Returns how many constraints get a dense row: all equalities, and at most 2n inequalities."""
    return min(len(is_ineq), int((~is_ineq).sum()) + 2 * num_params)


def fits_dense(num_params: int, is_ineq: np.ndarray) -> bool:
    side = num_params + num_kept_rows(num_params, is_ineq)
    return side <= MAX_DENSE_ROWS and num_params * len(is_ineq) <= MAX_ENTRIES


def flattened(problem: Problem, fun: ValueFn, like: PyTree) -> Evaluate:
    def evaluate(x: Array) -> tuple[Array, Array]:
        params = trees.unravel(x, like)
        return fun(params).astype(x.dtype), problem.constraints(params)

    return evaluate


def _lagrangian_grad(evaluate: Evaluate, size: int, weight: Array, point: Array) -> Array:
    """Returns that of `weight·f + y·c` in x and y, which `point` holds in that order."""
    (_, c), pullback = jax.vjp(evaluate, point[:size])
    return jnp.concatenate([pullback((weight, point[size:]))[0], c])


def kkt_products(evaluate: Evaluate) -> Callable[..., tuple[Array, Array]]:
    """Returns `products(vectors, x, y, weight)`, for the Lagrangian `weight·f + y·c`.

    That gives its gradient in x and y, and the product of its Hessian with each of the `vectors`.
    """

    def products(vectors: Array, x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        gradient = functools.partial(_lagrangian_grad, evaluate, len(x), weight)
        grad, product = jax.linearize(gradient, jnp.concatenate([x, y]))
        # Without the barrier, XLA computes each sine and cosine again for each vector.
        return grad, jax.vmap(lax.optimization_barrier(product))(vectors)

    return products


class Expansion(NamedTuple):
    """The Lagrangian at a point, to second order."""

    grad: Array
    c: Array
    hessian: SparseMatrix
    jacobian: SparseMatrix
    is_misfit: Array  # Whether the derivatives have an entry that the pattern lacks.


@pytree_node
@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """The values of its matrices are positions in the products, which are stacked by colour."""

    colours: Any  # Of each parameter, and then of each multiplier.
    hessian: SparseMatrix
    jacobian: SparseMatrix
    layout: saddle_point.Layout
    num_batches: int = dataclasses.field(metadata={"static": True})
    batch_size: int = dataclasses.field(metadata={"static": True})
    is_hinted: bool = dataclasses.field(metadata={"static": True})

    def trace(self, evaluate: Evaluate, x: Array, y: Array) -> Function:
        """Returns `kkt_products`, for `expand` in any precision."""
        vectors = jnp.zeros((self.batch_size, len(self.colours)), x.dtype)
        return Function.of(kkt_products(evaluate), vectors, x, y, jnp.ones((), x.dtype))

    def expand(self, products: Callable[..., Any], x: Array, y: Array, free: Array) -> Expansion:
        """Parameters that are not `free` are left out, as their derivatives need not exist."""
        probes = self._probes(x, y, free)
        num_products = self.num_batches * self.batch_size
        # No colour has the last few products, so they test the pattern.
        padded = jnp.pad(probes, ((1, 0), (0, 0)))

        def batch(number: Any) -> tuple[Array, Array]:
            colours = lax.iota(jnp.int32, self.batch_size) + number * self.batch_size
            rows = jnp.maximum(colours + len(padded) - num_products, 0)
            seeds = padded[rows] + (colours[:, None] == self.colours[None])
            return products(seeds, x, y, jnp.ones((), x.dtype))

        if self.num_batches == 1:
            gradient, found = batch(0)
        else:
            gradients, found = lax.map(batch, jnp.arange(self.num_batches, dtype=jnp.int32))
            gradient, found = gradients[0], found.reshape(num_products, -1)

        def filled(matrix: SparseMatrix, rows: Array | None) -> SparseMatrix:
            values = matrices.mapped(lambda positions: found.ravel()[positions], matrix)
            return matrices.masked(values, rows, free)

        hessian, jacobian = filled(self.hessian, free), filled(self.jacobian, None)

        def is_misfit(probe: Array, product: Array) -> Array:
            dx, dy = probe[: len(x)], probe[len(x) :]
            error = hessian.matvec(dx) + jacobian.rmatvec(dy) - product[: len(x)]
            terms = matrices.absolute(hessian).matvec(jnp.abs(dx))
            terms += matrices.absolute(jacobian).rmatvec(jnp.abs(dy))
            eps, sizes = float(jnp.finfo(x.dtype).eps), jnp.abs(x) + 1
            # A row may be all rounding, from terms that cancel. A hint gets no such leeway.
            floor = 0 if self.is_hinted else eps**0.5 * jnp.max(terms * sizes) / sizes
            is_wrong = free & (jnp.abs(error) > eps**0.25 * terms + floor)
            return is_wrong.any() & jnp.isfinite(error).all()

        tests = jax.vmap(is_misfit)(probes, found[-len(probes) :])
        grad = jnp.where(free, gradient[: len(x)], 0)
        return Expansion(grad, gradient[len(x) :], hessian, jacobian, tests.any())

    def _probes(self, x: Array, y: Array, free: Array) -> Array:
        """A hint is tested by block and in two units, so that no large entry hides another."""
        dx, dy = jnp.where(free, probe_vector(x), 0), probe_vector(y, 1)
        if not self.is_hinted:
            return jnp.append(dx * (jnp.abs(x) + 1), dy)[None]
        pairs = (dx * (jnp.abs(x) + 1), 0 * dy), (dx * x, 0 * dy), (0 * dx, dy)
        return jnp.stack(list(map(jnp.concatenate, pairs)))


def find(problem: Problem, evaluate: Evaluate) -> Structure | None:
    """Returns the structure of the KKT matrix, or None if that is small or has none to use."""
    size, count = trees.size(problem.box.lower), len(problem.is_ineq)
    hints = problem.given.hess_sparsity, problem.given.jac_sparsity
    _check_hints(hints, size, count)
    side = size + num_kept_rows(size, problem.is_ineq)
    is_optional = fits_dense(size, problem.is_ineq)
    # The sparse factor is a loop over single entries, which does not suit an accelerator.
    if is_optional and (side <= MAX_ELIMINATED or not platforms.is_cpu()):
        return None

    def unhinted_product(vector: Array, x: Array, y: Array, weight: Array) -> Array:
        parts = zip(lax.split(vector, (size, count)), hints, strict=True)
        seeds = jnp.concatenate([jnp.zeros_like(part) if hint else part for part, hint in parts])
        gradient = functools.partial(_lagrangian_grad, evaluate, size, weight)
        return jax.jvp(gradient, (jnp.concatenate([x, y]),), (seeds,))[1][:size]

    shapes = (size + count,), (size,), (count,), ()
    product = Function.of(unhinted_product, *(jnp.zeros(shape, problem.dtype) for shape in shapes))
    max_multiplications = side**3 / 6 / MIN_SAVING if is_optional else np.inf
    max_batch_size = max(1, MAX_BATCH_ENTRIES // product.max_intermediate)
    options = size, count, hints, max_multiplications, max_batch_size
    return detection.from_pattern(product, _prepare, *options)


def _check_hints(hints: tuple[Sparsity | None, ...], size: int, count: int) -> None:
    needed = {"hess_sparsity": (size, size), "jac_sparsity": (count, size)}
    for (name, shape), hint in zip(needed.items(), hints, strict=True):
        if hint is not None and hint.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, got {hint.shape}. The problem has {size:,} "
                f"parameters, and {count:,} constraints in eq and ineq together."
            )


def _prepare(
    entries: Entries | None,
    size: int,
    count: int,
    hints: tuple[Sparsity | None, ...],
    max_multiplications: float,
    max_batch_size: int,
) -> Structure | None:
    """`entries` are those of [H Jᵀ]."""
    if entries is None:
        return None
    parts = [np.stack(entries)]
    if hints[0] is not None:
        parts.append(hints[0].entries)
    if hints[1] is not None:
        parts.append(hints[1].entries[::-1] + np.array([[0], [size]]))
    # A matrix with no entry could not be indexed.
    rows, columns = np.concatenate([*parts, [[0], [size]]], axis=1)
    graph = sparse_ordering.adjacency(size + count, rows, columns)
    hessian, jacobian = _as_matrix(graph[:size, :size]), _as_matrix(graph[size:, :size])

    analyse = functools.partial(saddle_point.analyse, hessian, jacobian)
    try:
        is_dense, layout = saddle_point.cheapest(analyse, _dense_candidates(np.diff(graph.indptr)))
    except TooDense:
        return None
    if layout.num_multiplications > max_multiplications:
        return None
    colours = _colours(graph, size, is_dense)
    num_products = int(colours.max()) + 1 + (NUM_HINT_PROBES if any(hints) else 1)
    if num_products * len(colours) > MAX_ENTRIES:
        return None

    def positions(matrix: SparseMatrix, first_row: int) -> SparseMatrix:
        """Entry (i, j) is read from the later one's product, unless the other is dense."""
        earlier, later = np.sort([first_row + matrix.rows, matrix.columns], axis=0)
        seeded, read = np.where(
            is_dense[earlier] & ~is_dense[later], [earlier, later], [later, earlier]
        )
        return dataclasses.replace(
            matrix, values=(colours[seeded] * len(colours) + read).astype(np.int32)
        )

    num_batches = -(-num_products // max_batch_size)
    arrays = colours.astype(np.int32), positions(hessian, 0), positions(jacobian, size), layout
    batch_size = -(-num_products // num_batches)
    return jax.device_put(Structure(*arrays, num_batches, batch_size, any(hints)))


def _as_matrix(block: Any) -> SparseMatrix:
    block.sort_indices()
    rows = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
    rows, columns, offsets = (x.astype(np.int32) for x in (rows, block.indices, block.indptr))
    return SparseMatrix(None, rows, columns, offsets, block.shape)


def _dense_candidates(degrees: np.ndarray) -> list[np.ndarray]:
    """Returns one or two choices of the rows and columns that count as dense.

    Each dense one costs a product and a row of the factor. The largest degree among the others
    costs as many products, and a clique in the factor, so it is counted once and then squared.
    """
    ordered = np.sort(degrees)[::-1].astype(float)
    counts = [np.argmin(np.arange(len(ordered)) + ordered**power) for power in (1, 2)]
    return [degrees > limit for limit in distinct(ordered[counts].astype(int))]


def _colours(graph: Any, size: int, is_dense: np.ndarray) -> np.ndarray:
    colours, is_parameter = np.cumsum(is_dense) - 1, np.arange(len(is_dense)) < size
    sparse_rows, used = graph[~is_dense & is_parameter], int(is_dense.sum())
    for group in (~is_dense & is_parameter, ~is_dense & ~is_parameter):
        colours[group] = used + colour_columns(sparse_rows[:, group])
        used = colours[group].max(initial=used - 1) + 1
    return colours
