"""The certificate of a fixed point or a root: an estimate of the distance to it.

A slow map moves little while it is far away. Newton's step for `move(x) = 0` does not depend on the
rate, and comes from a few more evaluations (Knoll and Keyes, Jacobian-free Newton-Krylov Methods,
2004). Where it is too long, it is taken.

The fixed point may be a saddle. EM's Jacobian has an eigenvalue above 1 where the likelihood curves
upwards (Dempster, Laird and Rubin, 1977, theorem 4), and the power method finds its direction.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel
from optax_ext._src.linalg.products import matmul, norm, vecmat
from optax_ext._src.termination.candidate import Candidate, Coordinates, Verdict
from optax_ext._src.termination.probes import GROWTH
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.termination.tolerances import (
    MAX_RELATIVE_GAP,
    ROUNDINGS,
    Precision,
    value_noise,
)
from optax_ext._src.tracing import branches, interrupts, widening
from optax_ext._src.types import PyTree

# The relative distance that is sought: the seventh digit, about where float32 ends.
DISTANCE_RTOL = 2e-7
# The restart length of SciPy's GMRES. EM has few slow modes, and Krylov methods find those first.
MAX_KRYLOV = 20
# The Krylov solve ends at this multiple of the error of a forward difference.
KRYLOV_ROUNDINGS = 100
# An entry near 0 is measured against this fraction of its natural unit.
MIN_SIZE = 1e-2
MAX_STEPS, MAX_HALVINGS = 50, 5
# These steps of the power method favour an eigenvalue of 1 over one of 0.9 by a factor of 200.
MAX_POWER_STEPS = 50
# A random vector has less than this part in a given direction about once in a hundred times, for
# each entry's size of 1. One that has shrunk below it held no growing mode.
DECAYED = 1e-2
# The probes span these multiples of the parameters' size.
SHORTEST_PROBE, LONGEST_PROBE = GROWTH**-10, 1.0
# (params) -> (a value to be raised, the move).
Move = Callable[[PyTree], tuple[Array, PyTree]]


class _Point(NamedTuple):
    x: Array
    value: Array
    move: Array  # To the map's next point.


_Evaluate = Callable[[Array], _Point]


class _Krylov(NamedTuple):
    directions: Array
    products: Array  # Orthonormal.
    step: Array
    residual: Array
    num_iters: Array


def _gcr(matvec: Callable[[Array], Array], b: Array, rtol: float) -> tuple[Array, Array]:
    """Returns the least-residual solution by GCR (Eisenstat, Elman and Schultz, 1983), and ‖r‖."""
    size = min(len(b), MAX_KRYLOV)

    def body(state: _Krylov) -> _Krylov:
        direction = state.residual / jnp.abs(state.residual).max()
        product = matvec(direction)
        overlaps = matmul(state.products, product)
        product -= vecmat(overlaps, state.products)
        direction = safe_divide(direction - vecmat(overlaps, state.directions), norm(product))
        product = safe_divide(product, norm(product))
        length = matmul(product, state.residual)
        return _Krylov(
            state.directions.at[state.num_iters].set(direction),
            state.products.at[state.num_iters].set(product),
            state.step + length * direction,
            state.residual - length * product,
            state.num_iters + 1,
        )

    def cond(state: _Krylov) -> Array:
        return (state.num_iters < size) & (norm(state.residual) > rtol * norm(b))

    empty = jnp.zeros((size, len(b)), b.dtype)
    end = lax.while_loop(cond, body, _Krylov(empty, empty, jnp.zeros_like(b), b, jnp.int32(0)))
    return end.step, norm(end.residual)


class _Loop(NamedTuple):
    point: _Point
    saddle_value: Array  # That of the last saddle, which Newton's method would return to.
    stall: StallCounter
    status: Array


def largest_in_leaf(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.max(jnp.abs(x), initial=0)), params)


def certify(
    candidate: Candidate,
    move: Move,
    units: Callable[[PyTree], PyTree] = largest_in_leaf,
    *,
    is_map: bool = True,
) -> Verdict:
    """With `is_map`, `params + move` is the method's next point. Otherwise any units will do."""
    params, coordinates = candidate.params, Coordinates(candidate.params, True)
    given, returned = coordinates.encode(params), trees.precision(params)

    def encoded(x: Array) -> tuple[Array, Array]:
        value, step = move(coordinates.decode(x))
        return value.astype(x.dtype), coordinates.encode(step)

    floor = MIN_SIZE * jnp.abs(ravel(units(params)))
    floor += float(returned.eps) ** 0.5 * jnp.abs(coordinates.encode(candidate.start))
    is_due, max_steps = candidate.is_due, candidate.max_steps

    def body(cast: widening.Cast, precision: Precision, function: Any) -> Verdict:
        def evaluate(x: Array) -> _Point:
            return _Point(x, *function(x))

        found = _refine(evaluate, cast(given), cast(floor), is_due, is_map, max_steps, precision)
        x = coordinates.rounded(found.point.x)
        return Verdict(x, found.point.value, jnp.abs(found.point.move).max(), found.status)

    found = candidate.run_widened(body, [widening.Function.of(encoded, given)], returned)
    value, residual = (part.astype(given.dtype) for part in (found.value, found.residual))
    return Verdict(coordinates.decode(found.params), value, residual, found.status)


def _refine(
    evaluate: _Evaluate,
    x: Array,
    floor: Array,
    is_due: Array,
    is_map: bool,
    max_steps: Any,
    precision: Precision,
) -> _Loop:
    eps, fd_step = precision.eps, precision.eps**0.5

    def body(state: _Loop) -> _Loop:
        here = state.point
        sizes = jnp.abs(here.x) + floor
        sizes = jnp.where(sizes > 0, sizes, 1)

        def matvec(v: Array) -> Array:
            product = (here.move - evaluate(here.x + fd_step * sizes * v).move) / (fd_step * sizes)
            return jnp.where(jnp.isfinite(product).all(), product, v)  # At the edge of the domain.

        b = here.move / sizes
        if is_map:  # A move that rounding has swallowed may still have far to go.
            b += jnp.copysign(ROUNDINGS * eps * jnp.abs(here.x) / sizes, b)
        step, residual_norm = _gcr(matvec, b, KRYLOV_ROUNDINGS * fd_step)
        solved_part = 1 - safe_divide(residual_norm, norm(b))
        distance = jnp.abs(step).max() / solved_part
        stall = state.stall.after(distance, here.value, eps)
        is_idle = ~(distance < state.stall.error / 2) & (distance <= MAX_RELATIVE_GAP)
        is_near = distance <= (DISTANCE_RTOL if is_map else precision.quadratic_rtol)
        status = first_status(
            (is_near | is_idle, Status.CONVERGED),
            (stall.spent | (stall.num_steps >= MAX_STEPS), Status.STALLED),
        )

        def trial(carry: tuple[Array, _Point, Array]) -> tuple[Array, _Point, Array]:
            """The last is the map's step, and so is the one after an accepted trial."""
            count, best, _ = carry
            is_plain = count >= MAX_HALVINGS
            newton = here.x + 0.5 ** count.astype(x.dtype) * sizes * step
            found = evaluate(jnp.where(is_plain, best.x + best.move * float(is_map), newton))
            is_higher = found.value >= here.value - value_noise(here.value, eps)
            is_nearer = norm(found.move / sizes) < norm(b) / 2
            taken = (
                is_plain | (is_nearer & (found.value > state.saddle_value)) | (is_higher & is_map)
            )
            taken &= jnp.isfinite(found.value + found.move.sum())
            count = jnp.where(taken, MAX_HALVINGS, count + 1)
            return count, trees.where(taken, found, best), ~is_plain

        start = jnp.int32(0), here, status == int(Status.RUNNING)
        point = lax.while_loop(lambda carry: carry[2], trial, start)[1]
        state = _Loop(point, state.saddle_value, stall, status)
        if not is_map:
            return state
        return branches.run_if(status == int(Status.CONVERGED), leave_saddle, state)

    def leave_saddle(state: _Loop) -> _Loop:
        """From a saddle, takes the map's steps until they settle."""
        sizes = jnp.abs(state.point.x) + floor / MIN_SIZE
        sizes = jnp.where(sizes > 0, sizes, 1)
        point, is_saddle = _escape_saddle(evaluate, state.point, sizes, eps)
        saddle_value = point.value

        def not_done(carry: tuple[_Point, Array]) -> Array:
            point, count = carry
            moves = jnp.abs(point.move / sizes).max() > precision.quadratic_rtol / MAX_STEPS
            return is_saddle & moves & (count < max_steps)

        def step(carry: tuple[_Point, Array]) -> tuple[_Point, Array]:
            found = evaluate(carry[0].x + carry[0].move)
            is_finite = jnp.isfinite(found.value + found.move.sum())
            return trees.where(is_finite, found, carry[0]), jnp.where(is_finite, carry[1] + 1, last)

        last = jnp.asarray(max_steps, jnp.int32)
        point, count = lax.while_loop(not_done, step, (point, jnp.int32(0)))
        # A regularised map can lose value, so a higher point nearby may only lead back here.
        has_returned = jnp.abs((point.x - state.point.x) / sizes).max() <= MAX_RELATIVE_GAP
        has_returned &= (count < last) & (point.value < (saddle_value + state.point.value) / 2)
        is_saddle &= ~has_returned
        point = trees.where(is_saddle, point, state.point)
        stall = StallCounter.init(x)._replace(num_steps=state.stall.num_steps)
        is_exhausted = stall.num_steps >= MAX_STEPS
        status = first_status((~is_saddle, Status.CONVERGED), (is_exhausted, Status.STALLED))
        return _Loop(point, saddle_value, stall, status)

    status = jnp.where(is_due, jnp.int32(Status.RUNNING), jnp.int32(Status.STALLED))
    first = _Loop(evaluate(x), jnp.full((), -jnp.inf, x.dtype), StallCounter.init(x), status)
    return interrupts.while_loop(lambda state: state.status == int(Status.RUNNING), body, first)


def _escape_saddle(
    evaluate: _Evaluate, here: _Point, sizes: Array, eps: float
) -> tuple[_Point, Array]:
    """Returns a higher point from which the map leads away, and whether there is one."""
    direction, has_decayed = _slowest_mode(evaluate, here, sizes, eps)
    noise = value_noise(here.value, eps)

    def probe(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        """Goes outwards on one side until the value decreases, and then on the other."""
        length, best, _ = carry

        def step(_: Array, point: _Point) -> _Point:
            return evaluate(point.x + point.move)

        # The first step evaluates the probe, and the others take it back into the model's domain.
        start = here._replace(move=length * sizes * direction)
        found = lax.fori_loop(jnp.int32(0), jnp.int32(3), step, start)
        leads_away = jnp.sum((found.x - here.x) * found.move / sizes**2) > 0
        is_higher = (found.value > best.value + noise) & leads_away
        continues = (found.value >= here.value - noise) & (jnp.abs(length) < LONGEST_PROBE)
        next_length = jnp.where(continues, GROWTH * length, -SHORTEST_PROBE)
        return next_length, trees.where(is_higher, found, best), continues | (length > 0)

    first = jnp.full_like(here.value, SHORTEST_PROBE), here, ~has_decayed
    best = lax.while_loop(lambda carry: carry[2], probe, first)[1]
    return best, best.value > here.value


def _slowest_mode(
    evaluate: _Evaluate, here: _Point, sizes: Array, eps: float
) -> tuple[Array, Array]:
    """Returns it in units of `sizes`, with a largest entry of 1, and whether every mode decays."""
    fd_step = eps**0.5

    def body(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, length, count = carry
        product = v + (evaluate(here.x + fd_step * sizes * v).move - here.move) / (fd_step * sizes)
        growth = jnp.abs(product).max()
        return product / growth, length * growth, count + 1

    def cond(carry: tuple[Array, Array, Array]) -> Array:
        v, length, count = carry
        return (length * norm(v) > DECAYED) & (count < MAX_POWER_STEPS)

    # An entry at 0 may be at the edge of the domain, so it moves away from 0.
    v = probe_vector(here.x)
    v = jnp.where(jnp.abs(here.x) <= fd_step * sizes, jnp.copysign(v, here.x), v)
    v, length, _ = lax.while_loop(cond, body, (v, jnp.ones_like(here.value), jnp.int32(0)))
    return v, ~(length * norm(v) > DECAYED)
