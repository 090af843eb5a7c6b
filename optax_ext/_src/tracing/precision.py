"""Matrix products in full precision. Unasked, a GPU rounds them to TF32 and a TPU to bfloat16."""

import contextlib
from typing import Any

import jax


def current() -> str | None:
    config: Any = jax.config
    return config.jax_default_matmul_precision


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Makes the highest precision the default, unless the user has set one."""
    return jax.default_matmul_precision(current() or "highest")
