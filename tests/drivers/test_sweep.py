import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import optax_ext as ox

XS, YS = np.arange(1.0, 6), {"scale": np.arange(3.0), "shift": np.ones((3, 2))}
GRID = XS[:, None, None] * YS["scale"][:, None] + YS["shift"]


@pytest.fixture(params=["devices", "cores", "traced"])
def sweep(request, monkeypatch):
    if request.param == "cores":
        monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    if request.param != "traced":
        return ox.sweep
    return lambda fn, *axes, **options: jax.jit(lambda: ox.sweep(fn, *axes, **options))()


@pytest.mark.parametrize("batch_size", [None, 4, 100])
def test_gives_one_axis_for_each_and_traces_only_at_the_first_call(sweep, batch_size, x64):
    traces = []

    def point(x, y):
        traces.append(1)
        return {"out": x * y["scale"] + y["shift"]}

    found = sweep(point, XS, YS, batch_size=batch_size)["out"]
    np.testing.assert_array_equal(found, GRID, strict=True)
    assert len(traces) <= 2  # Over several devices, it first looks for tracers in the closure.
    traces.clear()
    sweep(point, XS + 1, YS, batch_size=batch_size)
    assert not traces


def test_zips_lists_and_keys(sweep):
    keys = jax.random.split(jax.random.key(0), 3)
    found, same = sweep(
        lambda key, x: (x * jax.random.normal(key), key), keys, [1, 2, 3], grid=False
    )
    assert_close(found, jax.vmap(jax.random.normal)(keys) * np.arange(1, 4))
    assert (same == keys).all()


def test_sweeps_solves_and_their_settings(sweep):
    def point(rate, centre):
        return ox.minimize(lambda x: (x - centre) ** 2, 0.0, ox.sgd(rate))

    found = sweep(point, [0.2, 0.4, 2.0], XS)
    assert found.success.tolist() == [[True] * 5, [True] * 5, [False] * 5]
    assert_close(found.params[1], XS)


def test_differentiates_through_a_closure(sweep):
    assert_close(jax.grad(lambda a: sweep(lambda x: a * x * x, XS).sum())(2.0), 55.0)


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ((), {}, "at least one axis"),
        ((3.0,), {}, "axis 0 must hold arrays"),
        ((XS, []), {}, "axis 1 must hold arrays"),
        (({"a": np.ones(2), "b": np.ones(3)},), {}, "share a leading dimension"),
        ((XS, YS), {"grid": False}, r"one length, got \[5, 3\]"),
        ((XS,), {"batch_size": 0}, "batch_size"),
        ((np.ones(2000),) * 3, {}, "over 2,147,483,647 points"),
    ],
)
def test_names_a_bad_argument(axes, options, message):
    with pytest.raises(ValueError, match=message):
        ox.sweep(jnp.add, *axes, **options)
