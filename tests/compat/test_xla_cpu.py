"""The learner's loop over steps is one kernel, whichever way this JAX needs to be asked."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import RULES, assert_close, assert_same, problem, rule, sparse

import optax_ext as ox
from optax_ext._src.compat import xla_cpu

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA on a CPU")
one_kernel = pytest.mark.skipif(not xla_cpu.STORES_IN_PLACE, reason="this jax would copy the table")
X, Y, _ = problem()
ROWS = sparse(X, Y)


def dispatched_loops(function, *args):
    """How many loops of the compiled program run outside a kernel."""
    text = jax.jit(function).lower(*args).compile().as_text()
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?(%\S+) \([^\n]*\{\n(.*?)^\}", text))

    def count(name):
        lines = [line for line in bodies[name].splitlines() if "xla_cpu_small_call" not in line]
        callees = re.findall(r"(?:body|to_apply)=(%[\w.-]+)", "\n".join(lines))
        return sum(" while(" in line for line in lines) + sum(map(count, callees))

    return count(re.search(r"(?m)^ENTRY (%\S+)", text)[1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RULES),
        ("ftrl", {"batch_size": 16}),
        *(("ftrl", {"num_models": count}) for count in (4, 16)),
    ],
)
@one_kernel
def test_only_the_loop_over_blocks_is_dispatched(name, options):
    learner = ox.linear_learner(rule(name), **options)
    assert dispatched_loops(learner.learn, learner.init(), ROWS) <= 1


@pytest.mark.parametrize("bits", [23, 24])
@one_kernel
def test_a_large_table_is_learnt_in_one_kernel_too(bits):
    learner = ox.linear_learner(ox.ftrl(0.1), 2**bits)
    assert dispatched_loops(learner.learn, jax.eval_shape(learner.init), ROWS) <= 1


def test_the_mark_is_used_by_just_the_versions_that_need_it(monkeypatch):
    is_used = xla_cpu.needs_mark()
    monkeypatch.setattr(xla_cpu, "needs_mark", lambda: False)
    jax.clear_caches()
    learner = ox.linear_learner(rule("ftrl"))
    num_dispatched = dispatched_loops(learner.learn, learner.init(), ROWS)
    jax.clear_caches()  # No later test may get this program.
    assert (num_dispatched > 1) == is_used


@pytest.mark.skipif(xla_cpu.needs_mark(), reason="this jax is not asked to prefetch")
def test_xla_keeps_a_prefetch_and_its_zeros():
    table, indices = jnp.array([[1.0, 2], [0, 0], [np.nan, 1]]), jnp.array([2, 0, 1, 7], "uint32")
    compiled = jax.jit(xla_cpu.prefetch).lower(table, indices).compile()
    assert " gather(" in compiled.as_text()
    assert compiled(table, indices).tolist() == [0] * 4


@pytest.mark.parametrize("shape", [(1, 8), (4, 8), (3, 5, 2)])
def test_interleaving_is_stacking(shape):
    vectors = list(np.random.default_rng(0).normal(size=shape).astype("f4"))
    assert_same(np.asarray(xla_cpu.interleave(vectors)), np.stack(vectors, 1))


def test_a_loss_that_no_kernel_can_hold_is_learnt_all_the_same():
    def loss(margin, label):
        order = jax.pure_callback(np.sign, label, label, vmap_method="expand_dims")
        return (margin - order) ** 2 / 2

    learner, plain = (ox.linear_learner(ox.sgd(0.01), 40, loss=one) for one in (loss, "squared"))
    assert dispatched_loops(learner.learn, learner.init(), ROWS) > 1
    assert_close(learner.learn(learner.init(), ROWS), plain.learn(plain.init(), ROWS))


def test_an_operand_that_xla_finds_no_use_for_does_not_abort_the_process():
    @jax.jit
    def total(steps, table, index):
        def body(step, total):  # In a table of one entry, the index cannot matter.
            return total + table[index]

        return xla_cpu.marked_loop(jnp.uint32(0), steps, body, table[0])

    given = np.uint32(3), np.ones(1, "f4"), np.uint32(0)
    assert total(*given) == jax.jit(lambda: total(*given))() == 4


@pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="this jax drops barriers before it fuses"
)
def test_a_materialized_chain_of_scalars_is_computed_once():
    def num_products(wrap):
        def users(x):
            value = wrap(sum((x[0] - shift) * x[1] for shift in range(1, 21)))
            return [jnp.where(value > bound, x[0], x[1]) for bound in range(5)]

        return jax.jit(users).lower(jnp.ones(2)).compile().as_text().count(" multiply(")

    assert num_products(xla_cpu.materialize) <= 20 < num_products(lambda value: value)


@pytest.mark.parametrize("add", [False, True])
def test_a_loop_of_stores_is_a_scatter(add):
    array, indices = np.arange(8, dtype="f4").reshape(4, 2), np.array([3, 4, 0, 9], np.uint32)
    updates, expected = np.arange(10, 18, dtype="f4").reshape(4, 2), array.copy()
    expected[[3, 0]] = updates[[0, 2]] + add * array[[3, 0]]

    def stored(array):
        def body(step, array):
            return xla_cpu.scatter(array, indices, updates, add=add)

        return xla_cpu.marked_loop(jnp.uint32(0), jnp.uint32(1), body, array)

    assert_same(np.asarray(stored(jnp.asarray(array))), expected)
    assert_same(np.asarray(jax.vmap(stored)(jnp.stack([array] * 2)))[1], expected)
