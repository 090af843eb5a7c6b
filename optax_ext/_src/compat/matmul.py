"""Asks for a product in the highest precision without slowing a CPU down.

A CPU has no lower precision, but in jax 0.12 asking for the highest selects a kernel that is
several times slower for a matrix times a vector. No release ends that, up to 0.12.2.
"""

import functools
from collections.abc import Callable

from jax import Array, lax

from optax_ext._src.compat import platforms

HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def highest_precision(product: Callable[..., Array], a: Array, b: Array) -> Array:
    """Returns `product(a, b, precision=HIGHEST)`."""
    highest = functools.partial(product, precision=HIGHEST)
    if not platforms.is_cpu():
        return highest(a, b)
    plain = functools.partial(product, precision=(lax.Precision.DEFAULT,) * 2)
    # The platform is known only at lowering, which then keeps one branch.
    return lax.platform_dependent(a, b, cpu=plain, default=highest)
