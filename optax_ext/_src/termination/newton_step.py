"""The Newton step and decrement, from a factor of the Hessian or from its products.

Both work at about a unit diagonal, so the parameters' units do not matter. The decrement is
gᵀH⁻¹g / 2, which is what the step gains (Boyd and Vandenberghe, 2004, section 9.5.1).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.linalg import small_matrices
from optax_ext._src.linalg.cg import CGState
from optax_ext._src.linalg.equilibration import equilibrate, equilibrate_dense, in_units, scaled_by
from optax_ext._src.linalg.products import matmul, vecmat
from optax_ext._src.termination.derivatives import Evaluation, LocalModel
from optax_ext._src.termination.tolerances import ROUNDINGS, max_gap, value_noise
from optax_ext._src.tracing import interrupts, rare
from optax_ext._src.types import PyTree, Scalar

# CG reduces the gradient by at least this factor: the forcing term of an inexact Newton method.
FORCING_TERM = 1e-3
# From a random vector, Lanczos finds an eigenvalue below −ε‖H‖ in about ln(n) / √ε steps
# (Kuczyński and Woźniakowski, 1992). These suffice for ε of a hundredth.
LANCZOS_STEPS = 60
EQUILIBRATION_SWEEPS = 3


class NewtonStep(NamedTuple):
    step: PyTree
    decrement: Array
    is_definite: Array  # To the working precision, and the step has been solved for.
    is_solved: Array
    is_indefinite: Array
    is_curved: Array  # Whether some direction has positive curvature, or a bound.
    # The direction of least curvature, and parts of x and of a random vector that have none.
    flat_directions: tuple[PyTree, ...]
    diagonal: PyTree  # Of |H|.
    variation: Array  # |xᵀH x|.
    num_products: Array


def binding(x: PyTree, at: Evaluation, diagonal: PyTree) -> tuple[PyTree, PyTree]:
    """Returns which parameters are free, and the step that takes the others to their bounds.

    A parameter is not free if its diagonal Newton step would cross its bound (Bertsekas, 1982).
    """
    if at.bounds is None:
        return jax.tree.map(lambda x: jnp.ones_like(x, bool), x), trees.zeros_like(x)
    gaps = jax.tree.map(
        lambda x, g, low, high: jnp.where(g > 0, low, high) - x, x, at.grad, *at.bounds
    )

    def is_free(gap: Array, g: Array, curvature: Array, low: Array, high: Array) -> Array:
        return (low < high) & ~((g != 0) & (jnp.abs(gap) * curvature <= jnp.abs(g)))

    free = jax.tree.map(is_free, gaps, at.grad, diagonal, *at.bounds)
    return free, jax.tree.map(lambda is_free, gap: jnp.where(is_free, 0, gap), free, gaps)


def finite(x: Array) -> Array:
    """A second derivative that does not exist, as at 0 in |x|^1.5, proves nothing."""
    return jnp.where(jnp.isfinite(x), x, 0)


def dense(model: LocalModel, damping: Array | None = None) -> NewtonStep:
    """`damping` is added to the unit diagonal."""
    x, at, sizes, eps = model.x, model.at, model.sizes, model.precision.eps
    hessian = finite(model.hessian())
    diagonal, variation = jnp.abs(jnp.diagonal(hessian)), jnp.abs(matmul(x, matmul(hessian, x)))
    free, to_bounds = binding(x, at, diagonal)
    identity = jnp.eye(len(x), dtype=x.dtype)
    if at.bounds is not None:
        hessian = jnp.where(free[:, None] & free[None], hessian, identity)
    matrix, scales = equilibrate_dense(hessian)
    if damping is not None:
        matrix += damping * identity
    # Without curvature to go by, the unit is the parameter's size.
    scales = jnp.where(jnp.any(hessian != 0, axis=1), scales, 1 / sizes)
    grad = jnp.where(free, at.grad, 0) / scales
    floor = ROUNDINGS * len(x) ** 0.5 * model.hessian_eps

    step, min_pivot = small_matrices.solve_definite(matrix, grad)
    # Pivots can exceed the least eigenvalue by far, so they are trusted only well above the floor.
    is_clear = min_pivot > floor**0.5

    def by_eigenvalues(_: Any) -> tuple[Array, ...]:
        values, vectors = small_matrices.eigh(matrix)
        threshold = floor * jnp.maximum(values.max(), 1)
        rotated = matmul(vectors.T, grad)
        lengths = rotated / jnp.maximum(jnp.abs(values), threshold)
        # Along a flat set of minima the slope is rounding, and is not followed.
        is_flat = jnp.abs(values) <= threshold
        is_noise = is_flat & (rotated * lengths <= value_noise(at.value, eps))
        samples = jnp.stack([x * scales, probe_vector(x)])
        components = jax.vmap(vecmat, (0, None))(samples, vectors)
        parts = jnp.where((values <= threshold)[None], components, 0)
        lowest = vectors[:, lax.argmin(values, 0, jnp.int32)]
        return (
            matmul(vectors, jnp.where(is_noise, 0, lengths)),
            matmul(rotated, lengths),
            values.min() > threshold,
            values.min() < -(model.hessian_eps**0.5),
            values.max() > threshold,
            jnp.concatenate([lowest[None], jax.vmap(matmul, (None, 0))(vectors, parts)]),
        )

    true, false = jnp.array(True), jnp.array(False)
    definite = step, matmul(grad, step), true, false, true, jnp.zeros((3, len(x)), x.dtype)
    step, gain, is_definite, is_indefinite, is_curved, flats = rare.run_if(
        ~is_clear, by_eigenvalues, definite
    )
    return NewtonStep(
        jnp.where(free, -step / scales, to_bounds),
        gain / 2 - matmul(at.grad, to_bounds),
        is_definite,
        true,
        is_indefinite,
        is_curved,
        tuple(jnp.where(free[None], flats / scales[None], 0)),
        diagonal,
        variation,
        jnp.int32(0),
    )


class _Krylov(NamedTuple):
    solution: PyTree
    conjugate: CGState
    min_curvature: Array  # Rayleigh quotients, without the shift.
    max_curvature: Array
    is_solved: Array
    num_products: Array


def conjugate_gradient(
    matvec: Callable[[PyTree], PyTree], b: PyTree, shift: Scalar, target: Array, budget: Array
) -> _Krylov:
    """Solves `(A + shift) x = b` until ‖r‖² ≤ `target`, or the curvature is not positive."""

    def body(state: _Krylov) -> _Krylov:
        conjugate, length, curvature = state.conjugate.step(
            lambda v: trees.add_scale(matvec(v), shift, v)
        )
        quotient = curvature / trees.dot(conjugate.direction, conjugate.direction) - shift
        return _Krylov(
            trees.add_scale(state.solution, jnp.abs(length), conjugate.direction),
            conjugate,
            jnp.minimum(state.min_curvature, quotient),
            jnp.maximum(state.max_curvature, quotient),
            (curvature > 0) & (trees.dot(conjugate.remainder, conjugate.remainder) <= target),
            state.num_products + 1,
        )

    def cond(state: _Krylov) -> Array:
        return ~state.is_solved & (state.min_curvature > -shift) & (state.num_products < budget)

    zero, is_solved = jnp.zeros_like(target), trees.dot(b, b) <= target
    start = _Krylov(
        trees.zeros_like(b), CGState.start(b), zero + jnp.inf, zero, is_solved, jnp.int32(0)
    )
    return interrupts.while_loop(cond, body, start)


def matrix_free(model: LocalModel, budget: Array, damping: Array | None = None) -> NewtonStep:
    x, at, sizes, eps = model.x, model.at, model.sizes, model.precision.eps

    def hessian_times(v: PyTree) -> PyTree:
        return jax.tree.map(finite, model.hessian_times(v))

    scales, is_curved = equilibrate(hessian_times, x, jnp.int32(EQUILIBRATION_SWEEPS))
    diagonal = jax.tree.map(lambda s, curved: jnp.where(curved, 1 / (s * s), 0), scales, is_curved)
    free, to_bounds = binding(x, at, diagonal)
    scales = jax.tree.map(jnp.where, is_curved, scales, sizes)
    scales = jax.tree.map(lambda is_free, s: jnp.where(is_free, s, 0), free, scales)
    matvec, grad = in_units(scales, hessian_times), scaled_by(scales, at.grad)
    variation = jnp.abs(trees.dot(x, hessian_times(x)))
    shift = ROUNDINGS**2 * model.hessian_eps

    # Even along the flattest direction, what CG leaves of the gradient must have little to gain.
    harmless = shift * max_gap(at.value, variation)
    terms = jnp.abs(at.value) + trees.total(lambda h, x: h * x * x, diagonal, x) / trees.size(x)
    rounding = jnp.minimum((ROUNDINGS * eps) ** 2 * terms, harmless)
    target = jnp.maximum(jnp.minimum(FORCING_TERM**2 * trees.dot(grad, grad), harmless), rounding)
    if damping is None:
        newton = conjugate_gradient(matvec, grad, shift, target, budget)
        is_tested = newton.is_solved
    else:  # A damped step is no test, so it need not be as accurate.
        target = jnp.where(damping > 0, FORCING_TERM * trees.dot(grad, grad), target)
        newton = conjugate_gradient(matvec, grad, shift + damping, target, budget)
        is_tested = newton.is_solved & (damping == 0)

    # A gradient on a line of symmetry never meets the negative curvature off it.
    probe = jax.tree.map(lambda is_free, z: jnp.where(is_free, z, 0), free, probe_vector(x))
    steps = jnp.where(is_tested, jnp.int32(LANCZOS_STEPS), 0)
    lanczos = conjugate_gradient(matvec, probe, shift, eps * trees.dot(probe, probe), steps)
    min_curvature = jnp.minimum(newton.min_curvature, lanczos.min_curvature)
    last = trees.where(newton.is_solved, lanczos.conjugate.direction, newton.conjugate.direction)
    along_x = jax.tree.map(
        lambda h, is_free, x: jnp.where(is_free & (h == 0), x, 0), diagonal, free, x
    )
    is_bounded = ~trees.all_true(lambda is_free: is_free, free)
    return NewtonStep(
        trees.sub(to_bounds, scaled_by(scales, newton.solution)),
        trees.dot(grad, newton.solution) / 2 - trees.dot(at.grad, to_bounds),
        newton.is_solved & (min_curvature > shift) & (trees.max_norm(along_x) == 0),
        newton.is_solved,
        min_curvature < -(model.hessian_eps**0.5),
        (jnp.maximum(newton.max_curvature, lanczos.max_curvature) > shift) | is_bounded,
        (scaled_by(scales, last), along_x, scaled_by(scales, lanczos.solution)),
        diagonal,
        variation,
        newton.num_products + lanczos.num_products,
    )
