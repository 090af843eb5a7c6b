"""A captured program is checked against the function itself, run by JAX."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, slow_except

from optax_ext._src.tracing import capture

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.array([0.3, -0.7, 1.1], np.float32)


def with_jvp(number, array):
    @jax.custom_jvp
    def function(x):
        return jnp.sin(x)

    function.defjvp(lambda x, t: (function(*x), number * array * function(*x) * t[0]))
    return function


def with_vjp(number, array):
    @jax.custom_vjp
    def function(x):
        return array * x

    function.defvjp(lambda x: (function(x), x), lambda x, ct: (number * array * x * ct,))
    return function


def with_second_rule(number, array):
    """The first derivative is always cos, and only the second has the constants."""
    cos = jax.custom_jvp(jnp.cos)
    cos.defjvps(lambda t, _, x: number * array * t)
    sin = jax.custom_jvp(jnp.sin)
    sin.defjvps(lambda t, _, x: cos(x) * t)
    return sin


def with_looping_rule(number, array):
    def scaled(x):
        return lax.fori_loop(0, 3, lambda _, z: z * number + array * x, x)

    function = jax.custom_vjp(scaled)
    function.defvjp(lambda x: (function(x), x), lambda x, ct: (scaled(x * ct) * int(10 * number),))
    return function


def counted_up(x, number, array):
    limit = lax.while_loop(lambda z: z[0] < 3 * number, lambda z: z * number + array, array)
    return x * limit


FAMILIES = {
    "plain": lambda n, a: lambda x: jnp.where(x > n - 1, x * n, a @ x) + jnp.abs(x) ** (n + 0.1),
    "integer": lambda n, a: lambda x: x * int(10 * n) + x[np.argsort(a)],
    "scan": lambda n, a: lambda x: lax.scan(lambda c, b: (c * n + b * x, c * a), x, a)[1].sum(0),
    "while": lambda n, a: lambda x: counted_up(x, n, a),
    "cond": lambda n, a: lambda x: lax.cond(x[0] > 0, lambda: x * x * n, lambda: x + a),
    "checkpoint": lambda n, a: jax.checkpoint(lambda x: jnp.sin(x * n + a)),
    "jit": lambda n, a: jax.jit(lambda x: jax.jit(lambda z: jax.nn.relu(z * n) * a)(x) * x),
    "jax's rules": lambda n, a: lambda x: jnp.logaddexp(x, n) + jax.nn.softplus(a * x),
    "solve": lambda n, a: lambda x: jnp.linalg.solve(jnp.outer(a, x) + n * jnp.eye(3), x),
    "custom_jvp": with_jvp,
    "jitted custom_jvp": lambda n, a: jax.jit(with_jvp(n, a)),
    "custom_vjp": with_vjp,
    "looping rule": with_looping_rule,
    "second rule": with_second_rule,
}


def derivatives(function, x):
    def total(x):
        return function(x).sum()

    return total(x), jax.grad(total)(x), jax.jacrev(jax.grad(total))(x)


@pytest.mark.parametrize(
    "family",
    slow_except(
        FAMILIES,
        "plain",
        "scan",
        "while",
        "cond",
        "jitted custom_jvp",
        "custom_vjp",
        "looping rule",
    ),
)
def test_other_constants_give_the_same_program_and_their_own_derivatives(family):
    first = FAMILIES[family](1.2, np.array([1.0, 2, 3]))
    second = FAMILIES[family](1.7, np.array([0.5, 0.2, 0.9]))
    a, b = capture.trace(first, X), capture.trace(second, X)
    assert jax.tree.structure(a) == jax.tree.structure(b)
    run = jax.jit(derivatives)
    for traced, function in ((a, first), (b, second)):
        assert_close(run(traced, X), jax.jit(derivatives, static_argnums=0)(function, X), 1e-4)


def surrogate(rule):
    function = jax.custom_jvp(jnp.floor)
    function.defjvps(lambda t, _, x: rule(x) * t)
    return function


def backward(rule):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, x), lambda x, ct: (rule(x) * ct,))
    return function


def nested(rule):
    return surrogate(surrogate(rule))


def called_back(function):
    return lambda x: jax.pure_callback(lambda z: function(np.asarray(z)), X, x)


def in_a_library_jit(rule):
    return lambda x: jnp.piecewise(x, [x > 0], [surrogate(rule), 0.0])


@pytest.mark.parametrize("make", [surrogate, backward, nested, called_back, in_a_library_jit])
def test_programs_that_print_alike_differ_by_their_rules_and_callbacks(make):
    a, b = (capture.trace(make(rule), X) for rule in (jnp.sin, jnp.cos))
    assert jax.tree.structure(a) != jax.tree.structure(b)


def test_programs_differ_by_what_is_fixed_when_compiling():
    functions = [
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x**2.0,
        lambda x: x**0.5,
        lambda x: x[:2],
        lambda x: x[1:],
        lambda x: (x, x),
        lambda x: [x, x],
        lambda x: jnp.piecewise(x, [x > 0], [lambda z: 0.0 * z, 1]),
        lambda x: jnp.piecewise(x, [x > 0], [lambda z: -0.0 * z, 1]),
    ]
    programs = {jax.tree.structure(capture.trace(function, X)) for function in functions}
    assert len(programs) == len(functions)


def test_a_rule_that_calls_itself_has_derivatives_of_any_order():
    function = traced = capture.trace(lambda x: with_jvp(2.0, 1.0)(x), 0.5)
    for _ in range(capture.MAX_DERIVATIVE_ORDER + 2):
        function = jax.grad(function)
    assert_close(function(0.5), 2 ** (capture.MAX_DERIVATIVE_ORDER + 2) * traced(0.5))


def test_a_rule_that_fails_is_an_error_only_where_it_is_needed():
    def fails(x):
        raise NotImplementedError("no second derivative")

    traced = capture.trace(nested(fails), 1.2)
    assert jax.grad(traced)(1.2) == 1
    with pytest.raises(TypeError, match="no second derivative"):
        jax.grad(jax.grad(traced))(1.2)


def test_the_numbers_of_a_derivative_that_is_not_taken_stay_out_of_the_program():
    def lines(count):
        function = jax.custom_jvp(lambda x: lax.fori_loop(0, 3, lambda _, z: 2 * z, x))
        function.defjvps(lambda t, _, x: sum(t * (n + 0.5) for n in range(count)))
        traced = capture.trace(function, X)
        return jax.jit(lambda traced: traced(X)).lower(traced).as_text().count("\n")

    assert lines(100) == lines(2)


def test_a_looping_rule_keeps_its_callback():
    def body(_, z):
        return jax.pure_callback(np.square, X, z) + 1

    function = jax.custom_jvp(lambda x: lax.fori_loop(0, 2, body, x))
    function.defjvps(lambda t, _, x: t)
    traced = capture.trace(function, X, runs_now=True)
    assert_close(traced(X), (X**2 + 1) ** 2 + 1)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_rests_during_a_trace_and_is_left_as_it_was(was_enabled):
    def fails(x):
        raise ValueError(f"enabled: {gc.isenabled()}")

    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(ValueError, match="enabled: False"):
            capture.trace(fails, X)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_python_number_keeps_its_weak_type(x64):
    schedule = capture.trace(lambda count: 0.1, 0)
    assert (schedule(0) * jnp.ones(2, jnp.float32)).dtype == jnp.float32
