"""On a host with an accelerator, sequential work goes to the CPU. A second device stands for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext._src.tracing import placement

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="pretends on a CPU")
TOL = {"tol": 1e-4}


@pytest.fixture(autouse=True)
def _with_an_accelerator(pretend, monkeypatch):
    pretend("gpu")
    monkeypatch.setattr(placement, "host_device", lambda: jax.devices()[1])
    monkeypatch.setattr(placement, "MAX_SMALL_ENTRIES", 1500)


def is_on_host(array):
    return array.devices() == {jax.devices()[1]} and not array.committed


def mean_of(data, **options):
    solution = ox.minimize(
        lambda m: jnp.mean((m - data) ** 2), jnp.zeros(()), ox.sgd(0.5), **options
    )
    np.testing.assert_allclose(solution.params, data.mean(), atol=1e-4)
    return solution.params


def test_a_small_solve_moves_with_its_certificate():
    assert is_on_host(mean_of(jnp.arange(5.0)))
    with jax.enable_x64():  # Otherwise its results come by way of NumPy.
        assert is_on_host(ox.models.lstsq([[1.0], [2.0], [3.0]], [2.0, 4.0, 7.0]).params)


def test_a_large_solve_stays_whether_its_arrays_are_given_or_made():
    assert not is_on_host(mean_of(jnp.linspace(0, 1, 2000), **TOL))
    made = ox.minimize(
        lambda m: jnp.mean((m - jnp.linspace(0, 1, 2000)) ** 2), 0.0, ox.sgd(0.5), **TOL
    )
    assert not is_on_host(made.params)


def test_what_the_user_placed_stays():
    accelerator = jax.devices()[0]
    assert mean_of(jax.device_put(jnp.arange(5.0), accelerator), **TOL).devices() == {accelerator}
    with jax.default_device(accelerator):
        assert not is_on_host(mean_of(jnp.arange(5.0), **TOL))


def test_a_search_moves_at_any_size(monkeypatch):
    monkeypatch.setattr(placement, "MAX_SMALL_ENTRIES", 1)
    solution = ox.models.knapsack(np.float32([3, 4, 5]), np.float32([2, 3, 4]), 5)
    assert (solution.value, is_on_host(solution.value)) == (7, True)


@pytest.mark.parametrize("normalize", [False, True])
def test_single_rows_are_learnt_on_the_host_and_batches_are_not(normalize):
    rows = ox.SparseRows.from_indices([[0, 1], [1, 2]], [1, 0])
    single, batched = (
        ox.linear_learner(ox.sgd(1.0), 4, batch_size=n, normalize=normalize) for n in (1, 2)
    )
    state, _ = single.learn(single.init(), rows, donate=True)
    assert is_on_host(state.table)
    assert single.predict(state, rows)[0] + jnp.zeros(()) > single.predict(state, rows)[1]
    assert not is_on_host(batched.learn(batched.init(), rows)[0].table)
    placed = jax.device_put(state, jax.devices()[0])
    assert not is_on_host(single.learn(placed, rows)[0].table)
