"""The sizes by which the certificate of a constrained minimum weighs and judges a point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained import kkt_conditions
from optax_ext._src.constrained.problem import Duals, Problem, ValueFn
from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.termination import tolerances
from optax_ext._src.types import PyTree

SOLUTION_RTOL = 2.0**-26  # √eps of float64, at which `polish` ends.
# Our own. Multipliers have diverged if they leave this many times the gradient that they should
# balance. Float32 alone leaves about a fifth of it on a chain of 3,000 links.
MAX_IMBALANCE = 1e3
SCALE_PROBES = 4


class Scales(NamedTuple):
    """How much each changes when the parameters move by their size."""

    objective: Array  # For each parameter.
    constraints: Array
    sizes: PyTree
    # Of the objective's gradient alone, in all. No multipliers can inflate it. It may be 0.
    gradient: Array


def without_vanished(start: PyTree) -> PyTree:
    """Returns it with 0 where an earlier solution is 0 but for its error, which is no size."""
    vanished = SOLUTION_RTOL * trees.max_norm(start)
    return jax.tree.map(lambda x: jnp.where(jnp.abs(x) <= vanished, 0, x), start)


def estimate_scales(
    problem: Problem, fun: ValueFn, x: PyTree, start: PyTree, duals: Duals
) -> tuple[Scales, Duals]:
    """By finite differences within the bounds. They steer the penalty, and cap the violation.

    Also returns `duals`, or zeros if they have diverged: their curvature would then hide any error.
    """
    largest = trees.max_norm(x)
    largest = jnp.where(largest > 0, largest, 1)

    def size(x: Array, start: Array) -> Array:
        cap = largest.astype(x.dtype)
        return jnp.abs(x) + jnp.where(start == 0, cap, jnp.minimum(jnp.abs(start), cap))

    sizes, fd_step = jax.tree.map(size, x, start), float(problem.precision().eps) ** (1 / 3)

    def perturbed(number: Array) -> tuple[Array, PyTree, PyTree]:
        length = jnp.where(number == 0, 0, jnp.asarray(fd_step, problem.dtype))
        step = jax.tree.map(jnp.multiply, sizes, probe_vector(x, number))
        y = problem.box.clip(trees.add_scale(x, length, step))
        at = kkt_conditions.Linearised.of(problem, fun, y)
        return at.c, at.grad, at.lagrangian_grad(duals.constraints)

    def change(samples: Array) -> Array:
        return jnp.nan_to_num(jnp.abs(samples[1:] - samples[:1]), posinf=0).max(axis=0) / fd_step

    c, grads, lagrangian_grads = lax.map(perturbed, jnp.arange(SCALE_PROBES + 1, dtype=jnp.int32))

    def terms(curved: PyTree) -> Array:
        return trees.total(lambda s, g, r: s * (jnp.abs(g[0]) + change(r)), sizes, grads, curved)

    gradient = terms(grads)
    imbalance = total_imbalance(jax.tree.map(lambda r: r[0], lagrangian_grads), duals, sizes)
    has_diverged = imbalance > MAX_IMBALANCE * gradient
    found = jnp.where(has_diverged, gradient, terms(lagrangian_grads)) / trees.size(x), change(c)
    objective, constraints = (jnp.where((x > 0) & (x < jnp.inf), x, 1) for x in found)
    duals = trees.where(has_diverged, trees.zeros_like(duals), duals)
    return Scales(objective, constraints, sizes, gradient), duals


def total_imbalance(lagrangian_grad: PyTree, duals: Duals, sizes: PyTree) -> Array:
    parts = lagrangian_grad, duals.lower, duals.upper, sizes
    return trees.total(lambda g, lower, upper, size: jnp.abs(g - lower + upper) * size, *parts)


def max_violation(scales: Scales, eps: float) -> Array:
    return jnp.minimum(eps**0.5 * scales.constraints, tolerances.MAX_VIOLATION)
