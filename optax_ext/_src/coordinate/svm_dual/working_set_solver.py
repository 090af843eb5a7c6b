"""Solves the problem of `box_qp.py` on a working set, whose block of K fits the CPU's cache.

It takes the two-variable steps of SMO (Platt, 1998), on pairs that are selected by WSS 3 of Fan,
Chen and Lin (2005), which is WSS 1 in the LIBSVM paper. `box_qp.py` translates their notation. In
neither paper: if SMO runs out of steps, conjugate gradient continues on the free set.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_ext._src.coordinate.projected_cg import Iterate, projected_cg
from optax_ext._src.coordinate.svm_dual.box_qp import extreme_grads, is_free
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.numerics import first_true, safe_divide
from optax_ext._src.linalg.products import matmul
from optax_ext._src.tracing import branches, interrupts

# These are our own (bench/sklearn_models.py).
# SMO ends when m − M has fallen to this fraction. Beyond that, a new working set gains more.
INNER_RTOL = 0.1
MAX_SMO_STEPS_PER_VARIABLE = 4
MAX_CG_STEPS_PER_VARIABLE = 2
# The first gain above this fraction of the best is taken, where the paper takes the best: XLA may
# compute a gain twice and round differently, so that none equals the maximum.
TIE_FRACTION = 0.999
# CG ends when the squared residual has fallen to this fraction, or the residual to so many
# roundings of the gradient.
CG_SQUARED_RTOL = 1e-6
CG_ROUNDINGS = 10


class _SMOState(NamedTuple):
    num_steps: Array
    beta: Array
    grad: Array
    not_done: Array


def solve_subproblem(block: Array, box: Box, beta: Array, grad: Array) -> Array:
    """Returns an approximate maximiser with the same sum. All arguments are the working set's."""
    end = _smo(block, box, beta, grad)
    return branches.run_if(
        end.not_done, lambda beta: _cg_on_free_set(block, box, beta, end.grad), end.beta
    )


def _smo(block: Array, box: Box, beta: Array, grad: Array) -> _SMOState:
    """Returns the last state, in which `not_done` means that the steps ran out."""
    diagonal = jnp.diagonal(block)
    indices = jnp.arange(len(beta), dtype=jnp.int32)
    finfo = jnp.finfo(beta.dtype)
    # The paper's ā_it is a fixed τ where a_it ≤ 0. Our τ is a floor, and scales with K.
    tau = finfo.eps * jnp.abs(diagonal).max() + finfo.tiny**0.5
    max_up, min_low = extreme_grads(box, beta, grad)
    initial_violation = max_up - min_low

    def body(state: _SMOState) -> _SMOState:
        beta, grad = state.beta, state.grad
        # WSS 3: i attains m(α) in I_up, and j maximises b_it² / ā_it over I_low where b_it > 0.
        # These are vectors over t. b_it is the slope along eᵢ − eₜ, and not the multiplier b.
        grad_up = jnp.where(beta < box.upper, grad, -jnp.inf)
        max_up = grad_up.max()
        i = first_true(grad_up == max_up)
        b_it = jnp.where((beta > box.lower) & (grad < max_up), max_up - grad, 0)
        a_it = jnp.maximum(diagonal[i] + diagonal - 2 * block[i], tau)  # ā_it, or Platt's η.
        gains = b_it * (b_it / a_it)  # Twice what an unclipped step adds to the value.
        j = first_true(gains >= TIE_FRACTION * gains.max())

        # Platt's step: the maximum along eᵢ − eⱼ, clipped to the box (his L and H). A variable that
        # reaches its bound is put exactly on it, so that it leaves I_up or I_low.
        max_step_i = box.upper[i] - beta[i]
        max_step_j = beta[j] - box.lower[j]
        step = jnp.minimum(b_it[j] / a_it[j], jnp.minimum(max_step_i, max_step_j))
        beta_i = jnp.where(step == max_step_i, box.upper[i], beta[i] + step)
        beta_j = jnp.where(step == max_step_j, box.lower[j], beta[j] - step)
        new = box.clip(jnp.where(indices == i, beta_i, jnp.where(indices == j, beta_j, beta)))
        grad -= (new[i] - beta[i]) * block[i] + (new[j] - beta[j]) * block[j]

        moved = (new[i] != beta[i]) | (new[j] != beta[j])
        violation = b_it.max()  # m − M before this step, so we take one more than the paper would.
        not_done = moved & (violation > INNER_RTOL * initial_violation)
        return _SMOState(state.num_steps + 1, new, grad, not_done)

    max_steps = MAX_SMO_STEPS_PER_VARIABLE * len(beta)
    start = _SMOState(jnp.int32(0), beta, grad, initial_violation > 0)
    return interrupts.while_loop(
        lambda state: state.not_done & (state.num_steps < max_steps), body, start
    )


def _cg_on_free_set(block: Array, box: Box, beta: Array, grad: Array) -> Array:
    """Returns β after conjugate gradient on the variables that are not at a bound."""
    eps = float(jnp.finfo(beta.dtype).eps)

    def project(beta: Array, v: Array) -> Array:
        """Returns the nearest direction that keeps the sum and the active bounds."""
        free = is_free(box, beta)
        mean = safe_divide(jnp.where(free, v, 0).sum(), free.sum().astype(v.dtype))
        return jnp.where(free, v - mean, 0)

    def matvec(direction: Array) -> tuple[Array, Array]:
        product = matmul(block, direction)
        return product, jnp.sum(direction * product)

    def is_unsolved(state: Iterate, residual: Array) -> Array:
        max_grad = jnp.where(is_free(box, state.x), jnp.abs(state.cache), 0).max()
        roundoff = CG_ROUNDINGS * eps * max_grad
        return (state.rz > CG_SQUARED_RTOL * state.initial_rz) & (abs(residual).max() > roundoff)

    return projected_cg(
        box,
        beta,
        grad,
        residual_fn=lambda beta, grad: grad,
        matvec=matvec,
        project=project,
        preconditioner=1.0,
        is_unsolved=is_unsolved,
        max_steps=MAX_CG_STEPS_PER_VARIABLE * len(beta),
    )[0]
