"""Programs that share a segment compile it once, and never take another's for their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import compiles

import optax_ext as ox
from optax_ext._src.tracing import float64, rare, segments


def split(function, *args):
    return segments.split(jax.jit(function), args)


def test_segments_give_what_the_whole_program_does():
    def function(x, unused):
        y = x + 1
        z, same = jax.jit(lambda: segments.shared(lambda: (y * 2, x)))()
        return {"sum": segments.shared(lambda: z.sum()) + y, "same": same, "x": x, "one": 1.0}

    x = np.arange(3, dtype=np.float32)
    found = split(function, x, 5)(x, 5)
    assert all(isinstance(leaf, jax.Array) for leaf in found.values())
    assert jax.tree.map(lambda leaf: leaf.tolist(), found) == {
        "sum": [13, 14, 15],
        "same": [0, 1, 2],
        "x": [0, 1, 2],
        "one": 1,
    }


@pytest.mark.parametrize("kind", ["literal", "array", "callback", "custom_jvp"])
def test_segments_that_differ_in_one_number_are_not_confused(kind):
    def scaling(factor):
        return {
            "literal": lambda x: x * factor,
            "array": jax.jit(lambda x: x * np.full(2, factor, np.float32)),
            "callback": lambda x: jax.pure_callback(lambda x: np.asarray(x) * factor, x, x),
            "custom_jvp": jax.custom_jvp(lambda x: x * factor),
        }[kind]

    def program(factor):
        function = scaling(factor)
        if kind == "custom_jvp":
            function.defjvps(lambda tangent, *_: tangent)
        return split(lambda x: segments.shared(lambda: function(x)), x)

    x = jnp.ones(2)
    programs = [program(2.0), program(3.0)]
    assert [run(x).tolist() for run in programs] == [[2, 2], [3, 3]]


def test_a_second_method_on_one_problem_compiles_no_certificate():
    def loss(x):
        return jnp.logaddexp(x, -2 * x).sum()

    start = jnp.ones(3)
    assert ox.minimize(loss, start, ox.bfgs()).success
    with compiles(2):  # What comes before it, and what comes after.
        found = ox.minimize(loss, start, ox.dfp())
    np.testing.assert_allclose(found.params, np.log(2) / 3, rtol=1e-6)


def halving(limit):
    """Halves x five times. Above `limit` it also takes 1 off, in a rare branch."""

    def function(x):
        def step(carry):
            count, x = carry
            return count + 1, rare.run_if(x > limit, lambda x: x - 1, x) / 2

        def loop():
            return lax.while_loop(lambda carry: carry[0] < 5, step, (0, x))[1]

        return segments.shared(lambda: float64.block(loop))

    return function


def test_a_rare_branch_is_compiled_only_once_it_is_reached():
    run = split(halving(100.0), small := np.float32(64))
    assert run(small) == 2
    with compiles(0):
        assert run(np.float32(96)) == 3
    with compiles(1):
        assert run(np.float32(259)) == 8
    assert jax.vmap(halving(100.0))(jnp.array([64.0, 259.0])).tolist() == [2, 8]


def test_a_segment_with_an_effect_runs_once():
    seen = []

    def function(x):
        def both():
            jax.debug.callback(seen.append, x)
            return rare.run_if(x > 0, jnp.negative, x)

        return segments.shared(both)

    assert split(function, x := np.float32(3))(x) == -3
    jax.effects_barrier()
    assert len(seen) == 1
