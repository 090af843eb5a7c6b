"""SMO on working sets (Joachims, 1999), with the pairs of Fan, Chen and Lin (2005).

A step touches only the set's own block of K, which stays in the cache. The other slopes are brought
up to date once for each set, by rows of K that are read, or computed, together.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.alternating.box_quadratic import Position, Region
from optax_ext._src.core.linalg import times
from optax_ext._src.core.masks import first_true, true_first
from optax_ext._src.linesearch.box import Box

_SET = 128
_ROWS = 32  # Of K, that are held at once.
_FALL = 0.1  # Of the set's largest violation. Beyond that, a new set gains more.
_MOST_STEPS = 20  # For each member of the set.


@dataclasses.dataclass(frozen=True)
class Pairs:
    entries: Callable[[Array, Array | None], Array]  # Of K, by rows and columns. None is all.

    def times(self, beta: Array) -> Array:
        every = jnp.arange(len(beta), dtype=jnp.int32)
        rows = jnp.pad(every, (0, -len(beta) % _ROWS)).reshape(-1, _ROWS)
        part = jax.checkpoint(lambda rows: times(self.entries(rows, None), beta))
        return lax.map(part, rows).ravel()[: len(beta)]

    def _spread(self, slopes: Array, rows: Array, changes: Array) -> Array:
        """`slopes` after those `changes`, of which the zeros cost nothing."""
        order, count = true_first(changes != 0)
        rows = jnp.pad(rows[order], (0, _ROWS))
        changes = jnp.pad(changes[order], (0, _ROWS))

        def part(turn: Array, slopes: Array) -> Array:
            own = [lax.dynamic_slice_in_dim(x, turn * _ROWS, _ROWS) for x in (rows, changes)]
            return slopes - times(own[1], self.entries(own[0], None))

        return lax.fori_loop(jnp.int32(0), (count + _ROWS - 1) // _ROWS, part, slopes)

    def memory(self, beta: Array) -> Array:
        """The members of the last set that stay for the next."""
        return jnp.arange(min(len(beta), _SET // 2), dtype=jnp.int32)

    def refreshed(self, region: Region, at: Position) -> Position:
        slopes = self._spread(region.linear, jnp.arange(len(at.beta), dtype=jnp.int32), at.beta)
        return at._replace(slopes=slopes, multiplier=region.multiplier(at.beta, slopes))

    def climbed(self, region: Region, at: Position, count: Array) -> Position:
        members = _working_set(region, at)
        block = self.entries(members, members)
        box = Box(*(bound[members] for bound in region.box))
        own = solved_block(block, box, at.beta[members], at.slopes[members], _FALL)
        beta = at.beta.at[members].set(own)
        slopes = self._spread(at.slopes, members, own - at.beta[members])
        stiffest = jnp.maximum(at.stiffest, jnp.diagonal(block).max())
        kept = members[-len(at.memory) :]
        return Position(beta, slopes, region.multiplier(beta, slopes), stiffest, kept)


def _working_set(region: Region, at: Position) -> Array:
    """Half of the last set, against zigzags, and then the steepest slopes in each direction."""
    if len(at.beta) <= _SET:
        return jnp.arange(len(at.beta), dtype=jnp.int32)
    net, members = at.slopes - at.multiplier, at.memory
    # On a CPU, `top_k` is quick only in float32.
    net = (net / (jnp.abs(net).max() + jnp.finfo(net.dtype).tiny)).astype(jnp.float32)
    for scores in (
        jnp.where(at.beta < region.box.upper, net, -2),
        jnp.where(at.beta > region.box.lower, -net, -2),
    ):
        chosen = lax.top_k(jnp.nan_to_num(scores).at[members].set(-3), _SET // 4)[1]
        members = jnp.concatenate([members, chosen])
    return members


def solved_block(block: Array, box: Box, beta: Array, slopes: Array, fall: float) -> Array:
    diagonal, places = jnp.diagonal(block), jnp.arange(len(beta), dtype=jnp.int32)
    finfo = jnp.finfo(beta.dtype)
    flattest = finfo.eps * jnp.abs(diagonal).max() + finfo.tiny**0.5
    spread = jnp.subtract(*Region(slopes, box, slopes).extremes(beta, slopes))

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, beta, slopes, _ = carry
        rising = jnp.where(beta < box.upper, slopes, -jnp.inf)
        top = rising.max()
        i = first_true(rising == top)
        drops = jnp.where((beta > box.lower) & (slopes < top), top - slopes, 0)
        bends = jnp.maximum(diagonal[i] + diagonal - 2 * block[i], flattest)
        gains = drops * (drops / bends)
        j = first_true(gains == gains.max())

        up, down = box.upper[i] - beta[i], beta[j] - box.lower[j]
        length = jnp.minimum(drops[j] / bends[j], jnp.minimum(up, down))
        raised = jnp.where(length == up, box.upper[i], beta[i] + length)
        lowered = jnp.where(length == down, box.lower[j], beta[j] - length)
        new = box.clip(jnp.where(places == i, raised, jnp.where(places == j, lowered, beta)))
        slopes -= (new[i] - beta[i]) * block[i] + (new[j] - beta[j]) * block[j]
        moved = (new[i] != beta[i]) | (new[j] != beta[j])
        return count + 1, new, slopes, moved & (drops.max() > fall * spread)

    start = jnp.int32(0), beta, slopes, spread > 0
    return lax.while_loop(lambda own: own[3] & (own[0] < _MOST_STEPS * _SET), step, start)[1]
