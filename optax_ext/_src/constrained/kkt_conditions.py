"""The KKT conditions: how far they are from holding, and when they may be said to hold.

No absolute bound suits every scale, so by default each condition is compared with the size of its
terms. A small relative change of the problem and the point would then make it exact. The
constants are our own, and bench/constrained_power.py exercises them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.constrained.problem import Duals, Problem, ValueFn
from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.types import PyTree

NUM_PROBES = 4  # Finite differences in an estimate of the scales.
MIN_RELATIVE_SIZE = 1e-3  # A typical size is at least this fraction of its reference.
# Scaling makes the objective and each constraint change by about this much when x doubles.
SCALED_OBJECTIVE = 100
SCALED_CONSTRAINT = 10
VALUE_PER_SCALE = 100  # A constraint's scale is at least its value over this.
COMPLEMENTARITY_FACTOR = 10  # Times the relative tolerance and the objective's terms.
TERMS_PER_BOUND_DUAL = 100  # A bound multiplier above the gradient terms over this absorbs them.


class Linearised(NamedTuple):
    """The problem at a point, to first order."""

    problem: Problem
    params: PyTree
    f: Array
    grad: PyTree
    c: Array
    jacobian_transpose: Callable[[Array], PyTree]  # y ↦ Jᵀy.

    @classmethod
    def of(cls, problem: Problem, fun: ValueFn, params: PyTree) -> "Linearised":
        return linearise(problem, params, *jax.value_and_grad(fun)(params))

    @property
    def violations(self) -> Array:
        return jnp.abs(self.problem.excess(self.c))

    def lagrangian_grad(self, y: Array) -> PyTree:
        """Returns ∇f + Jᵀy, which leaves out the multipliers of the bounds."""
        return jax.tree.map(jnp.add, self.grad, self.jacobian_transpose(y))


def linearise(problem: Problem, params: PyTree, f: Any, grad: PyTree) -> Linearised:
    c, pullback = jax.vjp(problem.constraints, params)
    f, grad, c = map(materialize, (jnp.asarray(f, problem.dtype), grad, c))
    return Linearised(problem, params, f, grad, c, lambda y: materialize(pullback(y)[0]))


class Errors(NamedTuple):
    """The largest error of each kind, unscaled."""

    stationarity: Array
    feasibility: Array
    signs: Array  # Dual feasibility.
    complementarity: Array

    @property
    def residual(self) -> Array:
        return functools.reduce(jnp.maximum, self)


def violation(problem: Problem, params: PyTree, c: Array) -> Array:
    outside = trees.max_norm(trees.sub(params, problem.box.clip(params)))
    return jnp.maximum(trees.max_norm(problem.excess(c)), outside)


def errors(at: Linearised, duals: Duals, lagrangian_grad: PyTree = None) -> Errors:
    y, z_lower, z_upper = duals
    lagrangian_grad = at.lagrangian_grad(y) if lagrangian_grad is None else lagrangian_grad
    y_ineq = jnp.where(at.problem.is_ineq, y, 0)

    def product(z: Array, x: Array, bound: Array) -> Array:
        return jnp.abs(z * jnp.where(z == 0, 0, x - bound))

    products = [
        trees.largest(product, z, at.params, bound)
        for z, bound in zip((z_lower, z_upper), at.problem.box, strict=True)
    ]
    return Errors(
        trees.largest(lambda g, zl, zu: jnp.abs(g - zl + zu), lagrangian_grad, z_lower, z_upper),
        violation(at.problem, at.params, at.c),
        trees.largest(lambda dual: jnp.abs(jnp.minimum(dual, 0)), (y_ineq, z_lower, z_upper)),
        trees.max_norm((y_ineq * at.c, *products)),
    )


def typical_size(params: PyTree, min_size: Array | float) -> Array:
    return jnp.clip(trees.max_norm(params), min_size, 1)


class Accuracy(NamedTuple):
    """The tolerances of the default test."""

    rtol: Any
    gradient_floor: Any  # This fraction of the largest gradient term is rounding in the others.
    violation_atol: Any  # No more violation is allowed, unless rounding forces it.
    violation_roundoff: Any  # That rounding, as a fraction of the constraint's scale.
    size_floor: Any  # A parameter counts as no smaller than this fraction of its typical size.

    @classmethod
    def of(cls, precision: Any, is_lenient: Any, dtype: Any) -> "Accuracy":
        """Returns the strict tolerances, or the lenient ones for a method that has stalled."""
        eps = float(precision.eps)
        strict = cls(
            rtol=max(1e-9, 30 * eps),
            gradient_floor=4 * eps,
            violation_atol=max(1e-8, 100 * eps),
            violation_roundoff=0.0,
            size_floor=1e-3,
        )
        lenient = cls(
            rtol=max(1e-6, eps**0.5),
            gradient_floor=max(1e-11, 30 * eps),
            violation_atol=max(1e-7, eps**0.5 / 4),
            violation_roundoff=16 * eps,
            size_floor=1.0,
        )
        pairs = zip(lenient, strict, strict=True)
        return cls(*(jnp.where(is_lenient, jnp.asarray(a, dtype), b) for a, b in pairs))

    def sizes(self, params: PyTree, extent: PyTree) -> PyTree:
        """Returns X, the size of each parameter, from its value and its largest past value."""
        max_extent = trees.max_norm(extent)
        overall = typical_size(params, MIN_RELATIVE_SIZE * jnp.where(max_extent > 0, max_extent, 1))

        def size(x: Array, extent: Array) -> Array:
            # An extent may come from a distant start, or from rounding, so the others bound it.
            cap = overall.astype(x.dtype)
            typical = jnp.where(extent > 0, jnp.clip(extent, MIN_RELATIVE_SIZE * cap, cap), cap)
            return jnp.abs(x) + self.size_floor.astype(x.dtype) * typical

        return jax.tree.map(size, params, extent)

    def active_tol(self, scale: Array, tol: Any) -> Array:
        """Returns the slack up to which a constraint counts as active."""
        default = self.rtol.astype(scale.dtype) * scale
        return default if tol is None else jnp.maximum(default, jnp.asarray(tol, scale.dtype))

    def max_violation(self, scale: Array) -> Array:
        """Returns the violation that each constraint may have."""
        return jnp.minimum(self.rtol * scale, self.violation_atol + self.violation_roundoff * scale)


class Scales(NamedTuple):
    sizes: PyTree  # X: of the parameters.
    gradient_terms: PyTree  # Of the Lagrangian: |g| + |J|ᵀ|y| + |H| X.
    constraint_scale: Array  # |J| X.
    gradient_scale: Array  # The largest entry of (|g| + |H| X) X, which the constraints balance.


def estimate_scales(fun: ValueFn, at: Linearised, y: Array, sizes: PyTree) -> Scales:
    """Returns the scales without forming a matrix, by finite differences within the bounds."""
    fd_step = float(at.problem.precision().eps) ** (1 / 3)
    lagrangian_grad = at.lagrangian_grad(y)

    def probe(count: Array, maxima: tuple[Any, ...]) -> tuple[Any, ...]:
        def perturb(x: Array, size: Array, sign: Array, lower: Array, upper: Array) -> Array:
            # The first probe has one sign, for the sums in which mixed signs would cancel.
            step = fd_step * size * jnp.where(count == 0, 1, sign)
            step = jnp.where((x + step < upper) & (x + step > lower), step, -step)
            return x + jnp.clip(step, (lower - x) / 2, (upper - x) / 2)

        def difference(before: Array, after: Array) -> Array:
            return jnp.nan_to_num(jnp.abs(after - before) / fd_step, posinf=0)

        signs = probe_vector(sizes, count)
        perturbed = jax.tree.map(perturb, at.params, sizes, signs, *at.problem.box)
        near = Linearised.of(at.problem, fun, perturbed)
        constraint_terms = at.jacobian_transpose(y * probe_vector(y, count))
        grads = at.grad, lagrangian_grad, near.lagrangian_grad(y)
        objective_terms = jax.tree.map(lambda g, *pair: abs(g) + difference(*pair), *grads)
        terms = jax.tree.map(lambda a, b: a + jnp.abs(b), objective_terms, constraint_terms)
        new = terms, difference(at.c, near.c), trees.largest(jnp.multiply, objective_terms, sizes)
        return jax.tree.map(jnp.maximum, maxima, new)

    start = trees.zeros_like((at.params, at.c, at.f))
    return Scales(sizes, *lax.fori_loop(jnp.int32(0), jnp.int32(NUM_PROBES), probe, start))


class Scaling(NamedTuple):
    """The divisors that make a method invariant to scale. The field names are stored.

    Unlike the gradient-based scaling of Wächter and Biegler (2006, section 3.8), it also scales up.
    """

    value: Array  # Of the objective.
    rows: Array  # Of each constraint.

    @classmethod
    def estimate(cls, fun: ValueFn, at: Linearised) -> "Scaling":
        sizes = jax.tree.map(lambda x: jnp.abs(x) + 1, at.params)
        scales = estimate_scales(fun, at, jnp.zeros_like(at.c), sizes)
        # The curvature counts too, since the start may be the unconstrained minimum.
        f = trees.largest(jnp.multiply, scales.gradient_terms, sizes) / SCALED_OBJECTIVE
        c = jnp.maximum(scales.constraint_scale, jnp.abs(at.c) / VALUE_PER_SCALE)
        c /= SCALED_CONSTRAINT
        return cls(*(jnp.where((x > 0) & (x < jnp.inf), x, 1) for x in (f, c)))


class ConvergenceCheck(NamedTuple):
    duals: Duals  # Exactly 0 where inactive.
    errors: Errors
    solved: Array
    feasible: Array


def check_convergence(
    at: Linearised, y: Array, scales: Scales, objective_scale: Array, accuracy: Accuracy, tol: Any
) -> ConvergenceCheck:
    """Returns whether the KKT conditions hold once inactive constraints lose their multipliers."""
    constraint_scale = scales.constraint_scale
    inactive = at.problem.is_ineq & (-at.c > accuracy.active_tol(constraint_scale, tol))
    # Any multiplier fits a constraint such as 0 ≤ 0, which pads a batch.
    y = jnp.where(inactive | (constraint_scale == 0) | (trees.max_norm(at.grad) == 0), 0, y)
    lagrangian_grad = at.lagrangian_grad(y)
    duals = with_bound_duals(at, y, lagrangian_grad, scales.sizes, accuracy, tol)
    primal = error_ratio(at.violations, accuracy.max_violation(constraint_scale)).max()
    dual = stationarity_error(at.params, lagrangian_grad, duals, scales, accuracy)
    found = errors(at, duals, lagrangian_grad)
    # This rejects log(x) beside its bound, where the complementarity product stays at 1.
    f_terms = jnp.abs(at.f) + trees.total(lambda g, x: jnp.abs(g * x), at.grad, at.params)
    max_product = jnp.sqrt(accuracy.rtol) * objective_scale
    max_product += COMPLEMENTARITY_FACTOR * accuracy.rtol * f_terms
    solved = (jnp.maximum(primal, dual) <= 1) & (found.complementarity <= max_product)
    solved = solved if tol is None else found.residual <= tol
    return ConvergenceCheck(duals, found, solved, primal <= 1)


def with_bound_duals(
    at: Linearised, y: Array, lagrangian_grad: PyTree, sizes: PyTree, accuracy: Accuracy, tol: Any
) -> Duals:
    """Returns `y` with the multipliers of the active bounds, which follow from the gradient."""

    def bound_dual(sign: int, g: Array, x: Array, bound: Array, size: Array) -> Array:
        active = sign * (x - bound) <= accuracy.active_tol(size, tol)
        return jnp.where(active, jnp.maximum(sign * g, 0), 0)

    sides = (
        jax.tree.map(functools.partial(bound_dual, sign), lagrangian_grad, at.params, bound, sizes)
        for sign, bound in zip((1, -1), at.problem.box, strict=True)
    )
    return Duals(y, *sides)


def stationarity_error(
    params: PyTree, lagrangian_grad: PyTree, duals: Duals, scales: Scales, accuracy: Accuracy
) -> Array:
    """Returns the error in stationarity, as a multiple of what is allowed."""

    def unabsorbed(zl: Array, zu: Array, terms: Array, size: Array) -> Array:
        # A term that a bound absorbs, such as a huge cost, adds no rounding to other parameters.
        return jnp.where(zl + zu > terms / TERMS_PER_BOUND_DUAL, 0, terms * size)

    leaves = duals.lower, duals.upper, scales.gradient_terms, scales.sizes
    floor = accuracy.gradient_floor * trees.largest(unabsorbed, *leaves)
    # Large multipliers that cancel have large terms, which must not excuse any gradient.
    ceiling = jnp.sqrt(accuracy.rtol) * scales.gradient_scale

    def ratio(g: Array, x: Array, zl: Array, zu: Array, terms: Array, size: Array) -> Array:
        tol = accuracy.rtol.astype(x.dtype) * terms + floor.astype(x.dtype) / (jnp.abs(x) + 1)
        return error_ratio(jnp.abs(g - zl + zu), jnp.minimum(tol, ceiling.astype(x.dtype) / size))

    return trees.largest(ratio, lagrangian_grad, params, *leaves)


def error_ratio(error: Array, allowed: Array) -> Array:
    return error / (allowed + jnp.finfo(error.dtype).tiny)
