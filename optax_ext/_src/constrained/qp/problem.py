"""A QP's data, with its bounds as rows, and the scaling under which it is solved."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.numerics import safe_divide, safe_rsqrt
from optax_ext._src.linalg import matrices
from optax_ext._src.linalg.matrices import Matrix, matvec, rmatvec

# Our own. Geometric means undo any change of units, and Ruiz's sweeps then bound the entries.
GEOMETRIC_SWEEPS = 3
RUIZ_SWEEPS = 1
# An earlier scale of the objective is kept, with its factor, while it is within this of the ideal.
MAX_COST_DRIFT = 100.0
MIN_HESSIAN_SIZE = 1e-3  # Below it, P would be lost in the regularisation.
# A limit is distant at this many times the typical one, which is found in so many rounds.
DISTANT_LIMIT = 100.0
LIMIT_ROUNDS = 4


class Problem(NamedTuple):
    """`G` is `A` alone, or with bounds `[A; −I; I]`."""

    P: Matrix  # Symmetric.
    q: Array
    A: Matrix
    h: Array  # 0 where there is no constraint.
    is_eq: Array
    is_ineq: Array  # Neither holds for a row whose limit is infinite.

    @classmethod
    def of(cls, P: Matrix, q: Array, A: Matrix, b: Array, num_eq: int, bounds: Any) -> "Problem":
        h, is_eq = b, jnp.arange(len(b)) < num_eq
        if bounds is not None:
            lower, upper = bounds
            is_fixed = lower == upper  # One equality, since two inequalities leave no interior.
            h = jnp.concatenate([b, jnp.where(is_fixed, jnp.inf, -lower), upper])
            is_eq = jnp.concatenate([is_eq, jnp.zeros_like(is_fixed), is_fixed])
        is_ineq = ~is_eq & (h != jnp.inf)
        return cls(P, q, A, jnp.where(is_eq | is_ineq, h, 0), is_eq, is_ineq)

    @property
    def has_bounds(self) -> bool:
        return len(self.h) > len(self.A)

    def split(self, z: Array) -> list[Array]:
        """Returns the entries for `A`, and then for any lower and upper bounds."""
        return list(lax.split(z, [len(self.A), *[len(self.q)] * (2 * self.has_bounds)]))

    def join(self, rows: Array, lower: Array, upper: Array) -> Array:
        return jnp.concatenate([rows, lower, upper]) if self.has_bounds else rows

    def rows(self, x: Array) -> Array:
        """Returns `G x`."""
        return self.join(matvec(self.A, x), -x, x)

    def columns(self, z: Array) -> Array:
        """Returns `Gᵀ z`."""
        z, *bounds = self.split(z)
        return rmatvec(self.A, z) + (bounds[1] - bounds[0] if bounds else 0)

    def row_terms(self, x: Array) -> Array:
        """Returns `|G| |x|`."""
        x = jnp.abs(x)
        return self.join(matvec(matrices.mapped(jnp.abs, self.A), x), x, x)

    def column_terms(self, z: Array) -> Array:
        """Returns `|G|ᵀ |z|`."""
        z, *bounds = self.split(jnp.abs(z))
        return sum(bounds, rmatvec(matrices.mapped(jnp.abs, self.A), z))

    def hessian_terms(self, x: Array) -> Array:
        return matvec(matrices.mapped(jnp.abs, self.P), jnp.abs(x))

    def violations(self, residuals: Array) -> Array:
        """Returns each constraint's violation, from `G x − h`."""
        excess = jnp.where(self.is_ineq, jnp.maximum(residuals, 0), 0)
        return jnp.where(self.is_eq, jnp.abs(residuals), excess)

    def signed(self, z: Array) -> Array:
        """Returns the nearest multipliers that have the right signs."""
        return jnp.where(self.is_eq, z, jnp.where(self.is_ineq, jnp.maximum(z, 0), 0))

    def value(self, x: Array) -> Array:
        return jnp.sum(x * (matvec(self.P, x) / 2 + self.q))

    def typical_limit(self) -> Array:
        """Returns the typical size of `h`, without limits such as 1e20 that stand for none."""
        sizes = jnp.abs(self.h)
        needed = jnp.where(self.is_eq | (self.h < 0), sizes, 0).max()  # x = 0 violates these.
        logs = _log_size(sizes)

        def trim(_: Array, typical: Array) -> Array:
            is_near = (sizes > 0) & (sizes <= jnp.maximum(DISTANT_LIMIT * typical, needed))
            return _geometric_mean(logs, is_near)

        return lax.fori_loop(0, LIMIT_ROUNDS, trim, jnp.full_like(needed, jnp.inf))

    def typical_data(self) -> Array:
        size = jnp.maximum(self.typical_limit(), typical_size(self.q))
        return jnp.where(size > 0, size, 1)

    def scaled(self, scaling: "Scaling") -> "Problem":
        columns, rows, cost = scaling
        return self._replace(
            P=matrices.scaled(self.P, cost * columns, columns),
            q=cost * columns * self.q,
            A=matrices.scaled(self.A, self.split(rows)[0], columns),
            h=rows * self.h,
        )


class Scaling(NamedTuple):
    """The user's x is `columns` times the solver's, and z is `rows / cost` times."""

    columns: Array
    rows: Array
    cost: Array

    @classmethod
    def equilibrating(cls, problem: Problem) -> "Scaling":
        """Returns scales from the matrices alone. Their `cost` gives `P` a largest entry of 1."""
        diagonal = jnp.abs(matrices.diagonal(problem.P))
        columns, rows = _geometric_scales(problem.A, diagonal)

        def cost(columns: Array) -> Array:
            return safe_divide(jnp.ones((), rows.dtype), (diagonal * columns**2).max())

        def sweep(_: Array, scales: tuple[Array, Array]) -> tuple[Array, Array]:
            columns, rows = scales
            A = matrices.scaled(problem.A, rows, columns)
            curvature = cost(columns) * diagonal * columns**2
            sizes = jnp.maximum(matrices.largest(A, 0), curvature), matrices.largest(A, 1)
            factors = [jnp.where(size > 0, safe_rsqrt(size), 1) for size in sizes]
            return columns * factors[0], rows * factors[1]

        columns, rows = lax.fori_loop(0, RUIZ_SWEEPS, sweep, (columns, rows))
        return cls(columns, problem.join(rows, 1 / columns, 1 / columns), cost(columns))

    def balanced(self, problem: Problem, earlier_cost: Array) -> "Scaling":
        """Lowers `cost` until `q` is no larger than `h`, so that z is about as large as x."""
        q = typical_size(self.columns * problem.q)
        h = problem._replace(h=self.rows * problem.h).typical_limit()
        balance = safe_divide(h, q)
        cost = jnp.where(balance > 0, balance, jnp.inf)
        cost = jnp.where(
            self.cost > 0, jnp.clip(cost, MIN_HESSIAN_SIZE * self.cost, self.cost), cost
        )
        cost = jnp.where(cost < jnp.inf, cost, 1)
        is_near = (earlier_cost < MAX_COST_DRIFT * cost) & (cost < MAX_COST_DRIFT * earlier_cost)
        return self._replace(cost=jnp.where(is_near, earlier_cost, cost))


def _log_size(x: Array) -> Array:
    """Scales need few digits, and a CPU vectorises the logarithm only in float32."""
    limits = jnp.finfo(jnp.float32)
    size = jnp.clip(jnp.where(x == 0, 1, jnp.abs(x)), float(limits.tiny), float(limits.max))
    return jnp.log(size.astype(jnp.float32)).astype(x.dtype)


def _geometric_mean(logs: Array, mask: Array) -> Array:
    count = jnp.sum(mask, dtype=logs.dtype)
    return jnp.where(count > 0, jnp.exp(safe_divide(jnp.where(mask, logs, 0).sum(), count)), 0)


def typical_size(x: Array) -> Array:
    """Returns the geometric mean of the entries that are not 0, or 0 without any."""
    return _geometric_mean(_log_size(x), x != 0)


def _geometric_scales(A: Matrix, diagonal: Array) -> tuple[Array, Array]:
    """Brings the logarithms of the entries near 0, by least squares (Curtis and Reid, 1972)."""
    logs, mask = matrices.mapped(_log_size, A), matrices.mapped(lambda x: jnp.sign(x) ** 2, A)
    is_curved, log_roots = jnp.sign(diagonal), _log_size(diagonal) / 2
    across, down = jnp.ones_like(diagonal), jnp.ones(len(A), diagonal.dtype)
    row_logs, row_counts = matvec(logs, across), matvec(mask, across)
    column_logs, column_counts = rmatvec(logs, down), rmatvec(mask, down) + is_curved

    def sweep(_: Array, scales: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, _ = scales
        rows = -safe_divide(row_logs + matvec(mask, columns), row_counts)
        cost = -safe_divide(jnp.sum(is_curved * (log_roots + columns)), is_curved.sum())
        total = column_logs + rmatvec(mask, rows) + is_curved * (log_roots + cost)
        return -safe_divide(total, column_counts), rows

    columns, rows = lax.fori_loop(0, GEOMETRIC_SWEEPS, sweep, (-log_roots, 0 * down))
    return jnp.exp(columns), jnp.exp(rows)
