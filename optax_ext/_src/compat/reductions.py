"""Takes several reductions of large arrays in one pass over the memory, on a CPU.

XLA gives each sum a pass of its own, and first writes to memory any term that two of them share.
It fuses the terms of a `lax.reduce` with several operands, and shares that among the cores if it
has several rows. No release ends that, up to jax 0.12.2.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import platforms, xla_cpu

# Our own (bench/solver_speed.py). Smaller arrays stay in the cache between passes.
MIN_ENTRIES = 2**16
ROW_ENTRIES = 2**12
MAX_TERMS = 10  # With more, the partial sums no longer fit in the registers.


def has_one_pass(x: Array) -> bool:
    """Returns whether `reduce` reads arrays like `x` once."""
    is_whole = jax.typeof(x).sharding.mesh.empty
    is_native = x.dtype in (jnp.float32, jnp.float64)
    return x.size >= MIN_ENTRIES and is_native and is_whole and platforms.is_cpu()


def reduce(
    terms: Callable[..., Sequence[Array]], *arrays: Array, num_maxima: int = 0
) -> list[Array]:
    """Returns the sum of each of `terms(*arrays)`, or for the first `num_maxima` its maximum.

    `terms` acts on each entry by itself, and holds no traced value. The terms of a maximum are
    never negative, and NaN wins.
    """

    def join(parts: Sequence[Array]) -> list[Array]:
        maxima = [jnp.max(part, initial=0) for part in parts[:num_maxima]]
        return maxima + [jnp.sum(part) for part in parts[num_maxima:]]

    def separately(*arrays: Array) -> list[Array]:
        return join(terms(*arrays))

    def together(*arrays: Array) -> list[Array]:
        size = arrays[0].size
        cut = size - size % ROW_ENTRIES
        rows = terms(*(x.ravel()[:cut].reshape(-1, ROW_ENTRIES) for x in arrays))
        parts = _reduce_rows(rows, num_maxima)
        if cut < size:
            rest = _reduce_rows(terms(*(x.ravel()[None, cut:] for x in arrays)), num_maxima)
            parts = [jnp.concatenate(pair) for pair in zip(parts, rest, strict=True)]
        return join(parts)

    if not has_one_pass(arrays[0]):
        return separately(*arrays)
    return xla_cpu.unless_transformed(together, separately)(*arrays)


def _reduce_rows(terms: Sequence[Array], num_maxima: int) -> list[Array]:
    # Floats without a sign are ordered as their bits are, whose maximum is three times quicker.
    bits = [abs(term).view(f"uint{8 * term.dtype.itemsize}") for term in terms[:num_maxima]]
    operands = [*bits, *terms[num_maxima:]]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [(lax.max if index < num_maxima else lax.add)(*pair) for index, pair in pairs]

    zeros = [jnp.zeros((), operand.dtype) for operand in operands]
    results = lax.reduce(operands, zeros, combine, (1,))
    return [result.view(term.dtype) for result, term in zip(results, terms, strict=True)]
