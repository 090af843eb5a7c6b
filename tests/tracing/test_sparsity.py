"""Patterns from a jaxpr, against the entries of the Jacobian at random points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.experimental import sparse

from optax_ext._src.compat.jaxpr_layout import Body
from optax_ext._src.linalg.colouring import colour_columns
from optax_ext._src.tracing.sparsity import propagation

SIZE = 36
ORDER = np.random.default_rng(0).permutation(SIZE)
BANDED = np.diff(np.eye(SIZE, dtype=np.float32), axis=0)
COO, CSR = sparse.BCOO.fromdense(BANDED), sparse.BCSR.fromdense(BANDED)


def swap(x):
    return lax.scan(lambda pair, u: ((jnp.sin(u), pair[0]), pair[1] * u), (x[0], x[1]), x)[1]


def by_counter(x):
    return lax.fori_loop(1, SIZE, lambda i, y: y.at[i].set(x[i] * x[i - 1]), x)


def substeps(x):
    def advance(state):
        return lax.fori_loop(0, 3, lambda _, s: s + jnp.sin(s[::-1]), state)

    return jax.vmap(advance)(x.reshape(-1, 2))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x[1:])


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0][:-1]))

EXACT = {
    "differences": lambda x: jnp.diff(jnp.sin(x), 2) * x[-1],
    "strides": lambda x: jnp.concatenate([x[::3] * x[2::3], jnp.flip(x)[:5]]),
    "axes": lambda x: jnp.tanh(x.reshape(2, 3, 6).transpose(2, 0, 1)).sum(axis=1),
    "roll and pad": lambda x: jnp.pad(x, 1, constant_values=1)[2:] * jnp.roll(x, 1),
    "stack and split": lambda x: jnp.stack(jnp.split(x, 3), axis=1).prod(axis=1),
    "tile and repeat": lambda x: jnp.tile(x, 2) * jnp.repeat(x, 2),
    "gather": lambda x: x[ORDER] * x.at[ORDER + 5].get(mode="fill", fill_value=1),
    "gathered rows": lambda x: x.reshape(12, 3)[ORDER[:5] % 12, 1:] ** 2,
    "segment sum": lambda x: jax.ops.segment_sum(x**2, ORDER % 7, 5),
    "set": lambda x: x.at[3:9].set(x[:6] ** 2).at[-1].set(0),
    "dynamic slices": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [40], [4]), [2]),
    "small matrices": lambda x: jnp.sin(x.reshape(-1, 3) @ BANDED[:3, :2] ** 0),
    "batched products": lambda x: jnp.einsum(
        "bi,bij->bj", x.reshape(-1, 2)[:6], x[:24].reshape(6, 2, 2)
    ),
    "a banded matrix": lambda x: jnp.append(jnp.sin(BANDED @ x), x @ BANDED.T),
    "a BCOO": lambda x: jnp.sin(COO @ x) @ COO,
    "a batched BCOO": lambda x: jax.vmap(lambda v: COO @ v)(jnp.stack([x, x[::-1] ** 2])),
    "a BCSR": lambda x: jnp.sin(CSR @ x),
    "a triangle": lambda x: jnp.triu(x.reshape(6, 6)) ** 2,
    "a convolution": lambda x: jnp.convolve(x, np.float32([1, -2, 1])) ** 2,
    "both sides of a where": lambda x: jnp.where(x > 0, jnp.roll(x, 1), jnp.roll(x, -1)) ** 2,
    "both sides of a cond": lambda x: lax.cond(x[0] > 0, lambda: x[1:] ** 2, lambda: x[:-1]),
    "batched solves": lambda x: jax.vmap(
        lambda s: jnp.linalg.solve(jnp.outer(s, s) + jnp.eye(3), s)
    )(x.reshape(-1, 3)),
    "a map": lambda x: lax.map(lambda row: row * row[0], x.reshape(-1, 3)),
    "a scan's carries": swap,
    "a loop's counter": by_counter,
    "a batched loop": substeps,
    "a custom derivative": rounded,
    "an index from the point": lambda x: jnp.sort(x.reshape(-1, 2)) ** 2,
}
COVERED = {
    "a cumulative sum": lambda x: jnp.cumsum(x.reshape(6, 6), axis=1) ** 2,
    "a Fourier transform": lambda x: jnp.abs(jnp.fft.rfft(x.reshape(6, 6))),
    "a window that moves": lambda x: lax.dynamic_slice(
        x.reshape(6, 6), [x.argmax() % 6, 1], [1, 3]
    ),
    "no rule": lambda x: lax.reduce_window(x, 0.0, lax.add, [3], [1], "VALID") ** 2,
}


def patterns(function):
    """Returns those found in forward and in reverse mode, and the entries that were seen."""
    points = np.random.default_rng(1).normal(size=(24, SIZE)).astype(np.float32)

    def flat(x):
        return function(x).ravel()

    seen = (jax.jit(jax.vmap(jax.jacfwd(flat)))(points) != 0).any(axis=0)

    def found(product, length):
        body = Body.of(jax.make_jaxpr(product)(np.zeros(length, np.float32), points[0]))
        matrix = np.zeros((sum(seen.shape) - length, length), bool)
        matrix[propagation.pattern(body, [None, None], [0])] = True
        return matrix

    forward = found(lambda v, x: jax.jvp(flat, (x,), (v,))[1], SIZE)
    return forward, found(lambda w, x: jax.vjp(flat, x)[1](w), len(seen)).T, np.asarray(seen)


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_is_that_of_the_jacobian(name):
    forward, reverse, seen = patterns(EXACT[name])
    np.testing.assert_array_equal(forward, seen)
    np.testing.assert_array_equal(reverse, seen)


@pytest.mark.parametrize("name", COVERED)
def test_a_coarse_rule_leaves_out_no_entry(name):
    forward, reverse, seen = patterns(COVERED[name])
    assert seen.any()
    assert (forward & reverse)[seen].all()
    assert forward.all() == (name == "no rule")


def test_no_row_has_a_colour_twice_and_a_shuffled_band_needs_only_its_width():
    random = np.random.default_rng(0)
    band = scipy.sparse.diags_array([1.0] * 5, offsets=range(5), shape=(200, 204)).tocsr()
    band = band[random.permutation(200)][:, random.permutation(204)]
    for matrix in (scipy.sparse.random_array((90, 70), density=0.05, rng=random), band):
        colours = colour_columns(matrix.astype(bool))
        assert (matrix.astype(bool) @ np.eye(colours.max() + 1)[colours]).max() == 1
    assert colours.max() + 1 == 5
