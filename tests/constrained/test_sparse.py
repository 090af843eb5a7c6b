"""Large problems with a sparse KKT matrix, in default mode, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import isotonic_regression, linprog
from support import compiles

import optax_ext as ox

STEPS = 2_000  # Its dense KKT matrix would be refused.
SHUFFLE = np.random.default_rng(0).permutation(3 * STEPS + 3)
START = np.append(np.zeros(3 * STEPS + 2), 1.0)[np.argsort(SHUFFLE)]


def unpack(z):
    """Returns the positions, speeds, forces and final time, which lie in `z` in any order."""
    return jnp.split(z[SHUFFLE], [STEPS + 1, 2 * STEPS + 2, 3 * STEPS + 2])


def time_and_effort(z, distance):
    *_, force, (time,) = unpack(z)
    return time * (1 + jnp.mean(force**2) / 2)


def motion(z, distance):
    position, speed, force, (time,) = unpack(z)
    h = time / STEPS
    return {
        "position": jnp.diff(position) - h * speed[:-1] - h * h / 2 * force,
        "speed": jnp.diff(speed) - h * force,
        "rest": jnp.stack([position[0], speed[0], speed[-1]]),
        "target": position[-1] - distance,
    }


CONSTRAINTS = {"eq": motion, "lower": np.where(START == 1, 0.1, -np.inf)}


def travel(distance, start=START, state=None):
    optimizer = ox.interior_point(**CONSTRAINTS)
    return ox.minimize(time_and_effort, start, optimizer, args=(distance,), state=state)


def best_time(distance):
    """The least effort in time T is 6 d² / T³, so the value is 4 T / 3. The error is STEPS⁻²."""
    return (18 * distance**2) ** 0.25


@pytest.fixture(scope="module")
def solution():
    return travel(2.0)


def test_a_shuffled_trajectory_with_a_free_final_time(solution):
    assert solution.success
    assert solution.num_steps < 30
    *_, force, time = unpack(solution.params)
    np.testing.assert_allclose(time, best_time(2), rtol=1e-6)
    np.testing.assert_allclose(force, 2**0.5 * (1 - (2 * np.arange(STEPS) + 1) / STEPS), atol=1e-6)
    np.testing.assert_allclose(ox.multipliers(solution).eq["target"], -best_time(2) / 3, rtol=1e-5)


def test_kkt_finds_the_multipliers_and_rejects_a_point_nearby(solution):
    report = ox.kkt(time_and_effort, solution.params, **CONSTRAINTS, args=(2.0,))
    assert report.satisfied
    assert report.independent
    np.testing.assert_allclose(report.multipliers.eq["target"], -best_time(2) / 3, rtol=1e-4)
    moved = solution.params.at[SHUFFLE[-9]].add(0.5)
    assert not ox.kkt(time_and_effort, moved, **CONSTRAINTS, args=(2.0,)).holds.stationarity


def test_a_start_with_zeros_but_for_rounding_gives_the_right_multipliers(solution):
    start = np.where(np.abs(solution.params) < 1e-12, 1e-25, solution.params)
    warm = travel(2.02, start, solution.state)
    assert warm.success
    assert warm.residual < 1e-5
    np.testing.assert_allclose(
        ox.multipliers(warm).eq["rest"][0], 2 / 3 * best_time(2.02) / 2.02, rtol=1e-5
    )


def test_the_gradient_of_a_large_solution():
    grad = jax.grad(lambda distance: unpack(travel(distance).params)[-1][0])(2.0)
    np.testing.assert_allclose(grad, best_time(2) / 4, rtol=1e-4)


SIZE = 300
ZEROS = np.zeros(SIZE)
DATA = np.random.default_rng(1).normal(size=SIZE) + np.linspace(0, 5, SIZE)


def isotonic(order, floor, cap, start=ZEROS, state=None):
    """Returns the fit that rises along `order`, starts at `floor` or above and ends below `cap`."""

    def rises(x, order, floor, cap):
        return jnp.append(-jnp.diff(x[order], prepend=floor), x[order[-1]] - cap)

    def error(x, *_):
        return jnp.sum((x - DATA) ** 2)

    optimizer = ox.interior_point(ineq=rises)
    return ox.minimize(error, start, optimizer, args=(order, floor, cap), state=state)


def test_the_pattern_follows_indices_that_change_and_infeasibility_is_found():
    for order in (np.arange(SIZE), np.random.default_rng(2).permutation(SIZE)):
        found = isotonic(order, 0.5, 9.0)
        assert found.success
        expected = np.maximum(isotonic_regression(DATA[order]).x, 0.5)
        np.testing.assert_allclose(found.params[order], expected, atol=1e-5)
    assert isotonic(order, 1.0, -1.0).status == ox.Status.INFEASIBLE


def test_a_warm_start_takes_few_steps_compiles_nothing_and_is_as_exact():
    order = np.arange(SIZE)
    first = isotonic(order, 0.5, 9.0)
    cold = isotonic(order, 0.51, 9.0, first.params)
    with compiles(0):
        warm = isotonic(order, 0.51, 9.0, first.params, first.state)
    assert warm.success
    assert 2 * warm.num_steps <= cold.num_steps
    np.testing.assert_allclose(
        warm.params, np.maximum(isotonic_regression(DATA).x, 0.51), atol=1e-6
    )


def test_hints_serve_where_the_indices_are_traced_and_a_wrong_one_is_noticed():
    size = 6_000
    pairs = np.random.default_rng(3).permutation(size).reshape(-1, 2)
    rows = np.repeat(np.arange(len(pairs)), 2)
    pattern = scipy.sparse.coo_array((np.ones(size), (rows, pairs.ravel())))

    def solver(**hints):
        optimizer = ox.interior_point(eq=lambda x, pairs: x[pairs].sum(axis=1) - 1, **hints)

        def fun(x, pairs):
            return jnp.sum(x[pairs] ** 2 * np.float32([[1, 3]]))

        return jax.jit(lambda pairs: ox.minimize(fun, jnp.zeros(size), optimizer, args=(pairs,)))

    with pytest.raises(ValueError, match="traced, pass jac_sparsity="):
        solver()(pairs)
    with pytest.raises(ValueError, match=r"jac_sparsity must have shape \(3000, 6000\)"):
        solver(jac_sparsity=pattern.T)(pairs)
    solve = solver(jac_sparsity=pattern, hess_sparsity=scipy.sparse.eye_array(size))
    found = solve(pairs)
    assert found.success
    np.testing.assert_allclose(found.params[pairs] - np.float32([[0.75, 0.25]]), 0, atol=1e-6)
    pairs[[0, 1], 0] = pairs[[1, 0], 0]
    assert solve(pairs).status == ox.Status.INVALID_INPUT


def test_a_tiny_move_is_not_solved_by_many_small_violations():
    """They would add up to the whole distance, and the time would be its bound."""
    for distance in (1e-2, 5e-3, 3e-3):
        found = travel(distance)
        assert found.success
        np.testing.assert_allclose(found.value, 4 / 3 * best_time(distance), rtol=1e-5)


@pytest.mark.slow
def test_a_chain_that_starts_straight_or_as_an_arch_ends_hanging():
    """The first steps drive its multipliers up without bound. The value is IPOPT's."""

    def links(x):
        joints = jnp.vstack([jnp.zeros(2), x, jnp.array([1.0, 0.0])])
        return jnp.sum(jnp.diff(joints, axis=0) ** 2, axis=1) - (2 / 101) ** 2

    along = np.linspace(0, 1, 102)[1:-1]
    for height in (0, 0.5, -0.1):
        start = np.stack([along, height * np.sin(np.pi * along)], axis=1)
        found = ox.minimize(lambda x: x[:, 1].mean(), start, ox.interior_point(eq=links))
        assert found.success or height >= 0
        assert not found.success or abs(found.value + 0.46014) < 1e-5


@pytest.mark.slow
def test_least_absolute_deviations_far_from_the_start():
    def bounded(params, x, y):
        weights, errors = params
        return x @ weights - y - errors, y - x @ weights - errors

    for seed in (0, 1, 4):
        random = np.random.default_rng(seed)
        x = random.normal(size=(200, 5))
        y = 1e3 * (x @ random.normal(size=5) + random.normal(size=200))
        start, optimizer = (np.zeros(5), np.zeros(200)), ox.interior_point(ineq=bounded)
        found = ox.minimize(lambda params, *_: params[1].sum(), start, optimizer, args=(x, y))
        best = linprog(-y, A_eq=x.T, b_eq=np.zeros(5), bounds=(-1, 1))  # The dual.
        assert found.status != ox.Status.INFEASIBLE
        np.testing.assert_allclose(found.value, -best.fun, rtol=1e-5)


@pytest.mark.slow
def test_a_start_at_a_saddle_ends_on_a_circle_of_minima():
    """Each point lies on a unit sphere, starts at its pole, and is best on the equator."""
    start = np.tile([0.0, 0.0, 1.0], (100, 1))
    optimizer = ox.interior_point(eq=lambda x: jnp.sum(x * x, axis=1) - 1)
    found = ox.minimize(lambda x: jnp.sum(x[:, 2] ** 2), start, optimizer)
    assert found.success
    np.testing.assert_allclose(found.params[:, 2], 0, atol=1e-5)
