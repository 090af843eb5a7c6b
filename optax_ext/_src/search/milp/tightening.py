"""Narrowing the integers' bounds without branching."""

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.search.milp.certificate import Certificate
from optax_ext._src.search.milp.program import Box, Program

import os
_MOST_ROUNDS = int(os.environ.get('R',4))


def propagated(program: Program, box: Box) -> Box:
    """A column can move no further than a row has room for, with all the others at their best.

    Where a row cannot hold, the result has a lower bound above an upper one.
    """
    matrix, rows = program.matrix, program.rows
    positive, negative = matrix > 0, matrix < 0
    inverse = 1 / jnp.where(matrix == 0, 1, jnp.abs(matrix))

    def room(sides: Array, rising: Array, falling: Array) -> Array:
        """`sides` less the least that `±matrix @ x` can be."""
        ends = jnp.where(positive, rising[None], jnp.where(negative, falling[None], 0))
        terms = matrix * ends
        return sides - jnp.sum(terms - program.rounding * jnp.abs(terms), 1)

    def reach(if_positive: Array, if_negative: Array) -> Array:
        rooms = jnp.where(positive, if_positive[:, None], jnp.where(negative, if_negative[:, None], jnp.inf))
        return (rooms * inverse).min(0) * (1 + 2 * program.eps)

    def narrow(run: tuple[Box, Array]) -> tuple[Box, Array]:
        (lower, upper), count = run
        above, below = room(rows.upper, lower, upper), room(-rows.lower, -upper, -lower)
        new = _within(program, Box(lower, upper), reach(above, below), reach(below, above))
        broken = (jnp.minimum(above, below) < 0).any()
        new = Box(*(jnp.where(broken, end, own) for end, own in zip((1, 0), new, strict=True)))
        moved = ((new.lower != lower) | (new.upper != upper)).any()
        return new, jnp.where(moved & ~broken, count + 1, _MOST_ROUNDS)

    first = jnp.where(program.integer.any(), jnp.int32(0), _MOST_ROUNDS)
    return lax.while_loop(lambda run: run[1] < _MOST_ROUNDS, narrow, (box, first))[0]


def priced_out(program: Program, box: Box, proof: Certificate, most: Array) -> Box:
    """Without the points that the reduced costs show to be worth over `most`."""
    gap = jnp.where(jnp.isfinite(proof.bound), most - jnp.nan_to_num(proof.bound), jnp.inf)
    reach = jnp.maximum(gap, 0) / jnp.where(proof.rates == 0, 1, jnp.abs(proof.rates))
    reach *= 1 + 4 * program.eps
    rising, falling = (jnp.where(own, reach, jnp.inf) for own in (proof.rates > 0, proof.rates < 0))
    return _within(program, box, rising, falling)


def _within(program: Program, box: Box, rising: Array, falling: Array) -> Box:
    """The integers at most `rising` above their lower bounds, and `falling` below their upper."""

    def limit(start: Array, reach: Array) -> Array:
        usable = program.integer & (jnp.abs(start) + reach < 1 / program.eps)
        return jnp.where(usable, start + jnp.floor(jnp.where(usable, reach, 0)), jnp.inf)

    return Box(
        jnp.maximum(box.lower, 0 - limit(-box.upper, falling)),
        jnp.minimum(box.upper, limit(box.lower, rising)),
    )
