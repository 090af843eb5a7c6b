"""What the constrained methods and `kkt` refuse."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

START = jnp.zeros(2)
CALLS = {
    "interior_point": lambda x, **given: ox.minimize(jnp.sum, x, ox.interior_point(**given)),
    "augmented_lagrangian": lambda x, **given: ox.minimize(
        jnp.sum, x, ox.augmented_lagrangian(**given)
    ),
    "kkt": lambda x, **given: ox.kkt(jnp.sum, x, **given),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"lower": 1.0, "upper": 0.0}, ValueError, "lower.*upper"),
        ({"lower": jnp.array([0.0, 2.0]), "upper": 1.0}, ValueError, "lower.*upper"),
        ({"lower": jnp.zeros(3)}, ValueError, "lower"),
        ({"upper": float("nan")}, ValueError, "upper"),
        ({"eq": [jnp.sum]}, TypeError, "eq must be a function.*several values"),
        ({"ineq": lambda x: x <= 1}, TypeError, "ineq must return real numbers, got bool"),
        ({"eq": lambda x: None}, TypeError, "eq must return real numbers, got None"),
        ({"eq": lambda x, level: x - level}, TypeError, "eq.*args"),
    ],
)
def test_bad_constraints(name, given, error, words):
    with pytest.raises(error, match=words):
        CALLS[name](START, **given)


def test_sizes_past_the_dense_limits_name_the_way_out():
    with pytest.raises(ValueError, match=r"no sparse structure.*5,000.*augmented_lagrangian"):
        CALLS["interior_point"](jnp.zeros(6000), eq=lambda x: jnp.sin(x.sum()))
    with pytest.raises(ValueError, match=r"at most 2,000.*Pass multipliers="):
        CALLS["kkt"](jnp.zeros(3000), eq=lambda x: x * x.sum())


@pytest.mark.parametrize(
    "inner", [optax.adam, "adam", ox.interior_point(), ox.gauss_newton(jnp.sin)]
)
def test_bad_inner_optimizers(inner):
    with pytest.raises(TypeError, match="inner must"):
        ox.augmented_lagrangian(eq=jnp.sum, inner=inner)


@pytest.mark.parametrize("method", [ox.interior_point, ox.augmented_lagrangian])
def test_misuse_of_a_method(method):
    optimizer = method(eq=lambda x, a: a @ x, args_like=(jnp.ones((1, 2)),))
    with pytest.raises(ValueError, match="args_like"):
        jax.eval_shape(
            lambda state: optimizer.update(
                START, state, START, value_fn=jnp.sum, args=(jnp.ones((2, 2)),)
            ),
            optimizer.init(START),
        )
    with pytest.raises(TypeError, match="args_like must be a tuple"):
        method(eq=jnp.sum, args_like=START)
    with pytest.raises(TypeError, match=r"needs an objective: use ox\.minimize"):
        ox.solve(method(eq=jnp.sum), START)


def test_bad_multipliers():
    with pytest.raises(ValueError, match="holds 0 sets of multipliers"):
        ox.multipliers(ox.lbfgs().init(START))
    with pytest.raises(TypeError, match=r"must be ox\.multipliers\(state\)"):
        CALLS["kkt"](START, eq=jnp.sum, multipliers=[1.0])
    with pytest.raises(ValueError, match=r"multipliers\.eq must have shape \(\), got \(2,\)"):
        CALLS["kkt"](START, eq=jnp.sum, multipliers=ox.Multipliers(eq=START))
    with pytest.raises(ValueError, match=r"multipliers\.ineq is given, but ineq= is not"):
        CALLS["kkt"](START, eq=jnp.sum, multipliers=ox.Multipliers(ineq=1.0))
