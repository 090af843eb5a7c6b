"""Reductions in one pass give NumPy's results, and write no term to memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from optax_ext._src.compat import reductions

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA on a CPU")
SIZE = reductions.MIN_ENTRIES + 5


def terms(x, y):
    step = x - y
    return abs(step) / abs(x), step * y, abs(step)


@jax.jit
def together(x, y):
    return reductions.reduce(terms, x, y, num_maxima=1)


def separately(x, y):
    largest, *others = terms(x, y)
    return [largest.max(), *(term.sum() for term in others)]


def pair(shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(1, 2, (2, *shape)).astype(dtype)


@pytest.mark.parametrize("shape", [(reductions.MIN_ENTRIES,), (SIZE,), (301, 7, 33)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_results_are_numpys(shape, dtype):
    x, y = pair(shape, dtype)
    with jax.enable_x64(dtype == np.float64):
        found = jax.device_get(together(x, y))
    assert [result.dtype for result in found] == [dtype] * 3
    np.testing.assert_allclose(found, separately(x, y), rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("index", [0, SIZE - 1])  # In a whole row, and in the rest.
@pytest.mark.parametrize("value", [1e-20, 0.0, np.nan, -np.nan, np.inf])
def test_one_extreme_entry_decides_the_maximum(index, value):
    x, y = pair((SIZE,))
    x[index] = value
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(together(x, y)[0], separately(x, y)[0], rtol=1e-6)


def test_it_has_derivatives_and_batches():
    x, y = pair((2, SIZE))

    def transformed(function):
        return jax.vmap(jax.value_and_grad(lambda x, y: sum(function(x, y))))(x, y)

    assert_close(transformed(together), transformed(separately), 1e-5)


def test_only_separate_reductions_write_their_terms_to_memory():
    """If they no longer do, the module may go."""
    x = jnp.ones(SIZE)

    def temporary_bytes(function):
        return jax.jit(function).lower(x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(together) < x.nbytes / 10
    assert temporary_bytes(separately) >= x.nbytes
