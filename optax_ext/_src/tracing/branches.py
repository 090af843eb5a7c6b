"""A branch that is skipped under `vmap` too."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def run_if(condition: Array, function: Callable[[Any], Any], operand: Any) -> Any:
    """Returns `function(operand)` if `condition`, or else `operand`.

    Under `vmap`, `lax.cond` always runs both branches. This runs only if some member needs it.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(carry[0]), function(carry[1])),
        (condition, operand),
    )[1]
