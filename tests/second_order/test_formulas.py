"""Each direction against its formula, written plainly in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import positive_definite, quadratic, rosenbrock, status
from support import assert_close, slow, slow_except

import optax_ext as ox

pytestmark = pytest.mark.usefixtures("x64")


def bfgs_update(inverse, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ inverse @ left.T + np.outer(s, s) / (s @ y)


def dfp_update(inverse, s, y):
    return (
        inverse + np.outer(s, s) / (s @ y) - np.outer(inverse @ y, inverse @ y) / (y @ inverse @ y)
    )


def visits(count, size=5):
    """Points, and gradients of a convex function that is no quadratic."""
    points = np.random.default_rng(1).normal(size=(count, size))
    return points, points @ positive_definite(size) + points**3


def fed(direction, points, gradients):
    state, update = direction.init(points[0]), jax.jit(direction.update)
    for point, gradient in zip(points, gradients, strict=True):
        scaled, state = update(gradient, state, point)
    return scaled, state


@pytest.mark.parametrize(("name", "formula"), [("bfgs", bfgs_update), ("dfp", dfp_update)])
@pytest.mark.parametrize("self_scaling", [False, True])
def test_dense_estimates_follow_their_formula(name, formula, self_scaling):
    points, gradients = visits(7)
    pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))
    inverse = np.eye(5) * (pairs[0][0] @ pairs[0][1]) / (pairs[0][1] @ pairs[0][1])
    for s, y in pairs:
        factor = max(1, s @ y / (y @ inverse @ y)) if self_scaling else 1
        inverse = formula(factor * inverse, s, y)
    scaled, state = fed(
        getattr(ox, f"scale_by_{name}")(self_scaling=self_scaling), points, gradients
    )
    assert_close(ox.inverse_hessian(state), inverse, 1e-10)
    assert_close(scaled, inverse @ gradients[-1], 1e-10)
    assert_close(ox.inverse_hessian(state, y), s, 1e-10)  # The secant equation.


def test_bfgs_and_dfp_are_duals():
    points, gradients = visits(3)

    def estimates(direction, points, gradients):
        return ox.inverse_hessian(fed(direction(self_scaling=False), points, gradients)[1])

    before, after = (estimates(ox.scale_by_bfgs, points[:n], gradients[:n]) for n in (2, 3))
    swapped = dfp_update(np.linalg.inv(before), gradients[2] - gradients[1], points[2] - points[1])
    assert_close(np.linalg.inv(after), swapped, 1e-9)


@pytest.mark.parametrize("copies", [1, 1000, 20_000])  # Larger leaves take other paths.
def test_lbfgs_is_bfgs_on_the_last_pairs(copies):
    points, gradients = visits(9)
    pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))[-3:]
    inverse = np.eye(5) * (pairs[-1][0] @ pairs[-1][1]) / (pairs[-1][1] @ pairs[-1][1])
    for s, y in pairs:
        inverse = bfgs_update(inverse, s, y)
    tiled = (np.tile(x[:, None], (1, copies, 1)) for x in (points, gradients))
    scaled, state = fed(ox.scale_by_lbfgs(memory_size=3), *tiled)
    assert_close(scaled[-1], inverse @ gradients[-1], 1e-10)
    if copies == 1:
        assert_close(ox.inverse_hessian(state), inverse, 1e-10)


def test_a_long_memory_of_a_large_leaf_gives_the_direction_of_a_small_one():
    points, gradients = visits(14, size=16)
    direction = ox.scale_by_lbfgs(memory_size=11)
    tiled = (np.tile(x, 4099) for x in (points, gradients))
    assert_close(fed(direction, *tiled)[0][-16:], fed(direction, points, gradients)[0], 1e-9)


@pytest.mark.parametrize("direction", [ox.scale_by_bfgs, ox.scale_by_dfp, ox.scale_by_lbfgs])
def test_a_pair_of_negative_curvature_is_skipped(direction):
    points, gradients = visits(4)
    expected = ox.inverse_hessian(fed(direction(), points[:3], gradients[:3])[1])
    gradients[3] = gradients[2] - (points[3] - points[2])
    scaled, state = fed(direction(), points, gradients)
    assert_close(ox.inverse_hessian(state), expected, 1e-12)
    assert_close(scaled, expected @ gradients[3], 1e-10)


@pytest.mark.parametrize("direction", [ox.scale_by_bfgs, ox.scale_by_lbfgs])
def test_after_a_failed_search_the_memory_goes_once_a_step_works(direction):
    points, gradients = visits(5)
    order = [0, 1, 2, 2, 3]
    before = ox.inverse_hessian(fed(direction(), points[:3], gradients[:3])[1])
    scaled, stuck = fed(direction(), points[order[:4]], gradients[order[:4]])
    assert_close(ox.inverse_hessian(stuck), before, 1e-12)
    assert np.all(np.sign(scaled) == np.sign(gradients[2]))
    anew = ox.inverse_hessian(fed(direction(), points[2:4], gradients[2:4])[1])
    assert_close(
        ox.inverse_hessian(fed(direction(), points[order], gradients[order])[1]), anew, 1e-10
    )


@pytest.mark.parametrize("method", ["fletcher-reeves", "polak-ribiere", "hager-zhang"])
@pytest.mark.parametrize("new", [(0.1, 1.0, 0.2), (0.5, 0.1, 0.0), (-0.3, 0.4, 0.1)])
def test_nonlinear_cg_uses_its_beta(method, new):
    old, new = np.array([1.0, 0.05, 0.0]), np.array(new)
    d, y = -old, new - old
    beta = {
        "fletcher-reeves": new @ new / (old @ old) * (abs(new @ old) < 0.2 * new @ new),
        "polak-ribiere": max(new @ y / (old @ old), 0),
        "hager-zhang": max(
            (y - 2 * d * (y @ y) / (d @ y)) @ new / (d @ y), 0.4 * d @ old / (d @ d)
        ),
    }[method]
    expected = new - beta * d if (new - beta * d) @ new > 0 else new
    scaled, _ = fed(ox.scale_by_nonlinear_cg(method=method), [np.zeros(3), d], [old, new])
    assert_close(scaled / np.linalg.norm(scaled), expected / np.linalg.norm(expected), 1e-12)


EXACT = ox.wolfe(decrease=1e-12, curvature=1e-10)


@pytest.mark.parametrize(
    "optimizer",
    [
        ox.bfgs(linesearch=EXACT),
        slow(ox.dfp(linesearch=EXACT)),
        slow(ox.lbfgs(linesearch=EXACT)),
        ox.nonlinear_cg(linesearch=EXACT),
        slow(ox.nonlinear_cg(method="fletcher-reeves", linesearch=EXACT)),
        slow(ox.nonlinear_cg(method="hager-zhang", linesearch=EXACT)),
    ],
)
def test_exact_searches_give_the_iterates_of_linear_cg(optimizer):
    matrix, b, start = positive_definite(5), np.arange(5.0), np.linspace(1, 2, 5)
    options = {"max_steps": 5, "history": "params", "tol": 0}
    expected = ox.solve(ox.linear_cg(lambda v: matrix @ v, b), start, **options).history.params
    found = ox.minimize(quadratic, start, optimizer, args=(matrix, b), **options).history.params
    assert_close(found, expected, 1e-7)
    assert_close(found[-1], np.linalg.solve(matrix, b), 1e-7)


@pytest.mark.slow
def test_the_estimate_at_the_solution_is_the_inverse_hessian():
    matrix, b = positive_definite(4), np.arange(4.0)
    optimizer = ox.bfgs(self_scaling=False, linesearch=EXACT)
    found = ox.minimize(quadratic, np.ones(4), optimizer, args=(matrix, b), tol=0, max_steps=5)
    assert_close(ox.inverse_hessian(found.state), np.linalg.inv(matrix), 1e-3)
    found = ox.minimize(rosenbrock, np.array([-1.2, 1]), ox.bfgs())
    np.testing.assert_allclose(ox.inverse_hessian(found.state), [[0.5, 1], [1, 2.005]], rtol=0.1)


@pytest.mark.parametrize("direction", [ox.scale_by_newton, ox.scale_by_newton_cg])
def test_newton_solves_with_the_hessian_of_a_function_that_takes_keywords(direction):
    matrix, b, x = positive_definite(2), np.ones(2), np.array([0.3, -2.0])
    grad = matrix @ x - b
    found, _ = direction().update(
        grad, direction().init(x), x, value_fn=quadratic, matrix=matrix, b=b
    )
    assert_close(found, np.linalg.solve(matrix, grad), 1e-10)


def test_newton_does_not_depend_on_the_units():
    def path(units):
        start = np.array([-1.2, 1.6]) / units  # The Hessian is indefinite there.
        found = ox.minimize(lambda x: rosenbrock(x * units), start, ox.newton(), tol=0, max_steps=5)
        return found.params * units

    assert_close(path(np.array([1e-6, 1e5])), path(np.ones(2)), 1e-7)


@pytest.mark.slow
def test_large_problems_need_no_matrix():
    size = 200_000
    curvatures = np.linspace(1, 20, size)
    for optimizer in (ox.newton_cg(), ox.lbfgs()):
        found = ox.minimize(
            lambda x: jnp.sum(curvatures * jnp.cosh(x - 1)), jnp.zeros(size), optimizer
        )
        assert status(found) == "CONVERGED"
        assert_close(found.params, np.ones(size), 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "instead"),
    [
        (ox.newton(), "newton_cg"),
        (ox.bfgs(), "lbfgs"),
        (ox.dfp(), "lbfgs"),
        (ox.levenberg_marquardt(abs, linear_solver="qr"), "cg"),
    ],
)
def test_a_dense_method_refuses_a_large_problem(optimizer, instead):
    run = ox.solve if instead == "cg" else lambda method, x: ox.minimize(jnp.sum, x, method)
    with pytest.raises(ValueError, match=f"at most 10,000.*1,000,000.*{instead}"):
        run(optimizer, jnp.zeros(10**6))


LINE_SEARCHES = {
    "armijo": ox.armijo(),
    "zoom": optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one"),
    "backtracking": optax.scale_by_backtracking_linesearch(50),
}


# `lbfgsb` calls a search itself, in one way for ours and in another for Optax's.
@pytest.mark.parametrize(
    ("method", "linesearch"),
    [
        ("bfgs", "backtracking"),
        slow("bfgs", "armijo"),
        slow("newton", "zoom"),
        slow("lbfgsb", "armijo"),
        slow("lbfgsb", "zoom"),
        slow("lbfgsb", "backtracking"),
    ],
)
def test_takes_other_line_searches(method, linesearch):
    bounds = (-2.0, 2.0) if method == "lbfgsb" else ()
    optimizer = getattr(ox, method)(*bounds, linesearch=LINE_SEARCHES[linesearch])
    found = ox.minimize(rosenbrock, np.array([-1.2, 1]), optimizer)
    assert status(found) == "CONVERGED"
    assert_close(found.params, np.ones(2), 1e-6)


@pytest.mark.parametrize("order", range(5))
def test_taylor_matches_the_series(order):
    model = ox.taylor(lambda p: jnp.exp(p["x"] + 2 * p["y"]), {"x": 0.5, "y": 0.0}, order=order)
    expected = np.exp(0.5) * np.sum(
        0.9 ** np.arange(5) / [1, 1, 2, 6, 24], where=np.arange(5) <= order
    )
    assert_close(model({"x": 0.8, "y": 0.3}), expected, 1e-12)


def test_taylor_of_a_polynomial_is_itself():
    x, centre = np.array([2.0, -3.0]), np.array([0.3, 0.7])
    assert_close(ox.taylor(rosenbrock, centre, order=4)(x), rosenbrock(x), 1e-12)
    assert_close(
        jax.hessian(ox.taylor(rosenbrock, centre))(x), jax.hessian(rosenbrock)(centre), 1e-12
    )


def badly_scaled_quadratic(products):
    """Well conditioned, but for units that span eight powers of ten. It counts Hessian products."""
    random = np.random.default_rng(0)
    rows, units = random.normal(size=(200, 40)), 10 ** random.uniform(-4, 4, 40)
    hessian = rows.T @ rows * units * units[:, None]

    @jax.custom_jvp
    def gradient(x):
        return hessian @ x

    @gradient.defjvp
    def _(x, v):
        jax.debug.callback(lambda _: products.append(1), v[0])
        return gradient(x[0]), hessian @ v[0]

    @jax.custom_jvp
    def fun(x):
        return x @ hessian @ x / 2

    fun.defjvp(lambda x, v: (fun(x[0]), gradient(x[0]) @ v[0]))
    return fun, random.normal(size=40) / units


@pytest.mark.slow
def test_newton_cg_sees_through_the_units_of_its_parameters():
    products = []
    fun, start = badly_scaled_quadratic(products)
    found = ox.minimize(fun, start, ox.newton_cg(), max_steps=12)
    jax.effects_barrier()
    assert found.value < 1e-10 * fun(start)
    assert len(products) < 12 * len(start)


@pytest.mark.parametrize("budget", slow_except([1, 12, 24], 12))
def test_newton_cg_counts_its_scaling_against_its_budget(budget):
    products = []
    fun, x = badly_scaled_quadratic(products)
    direction = ox.scale_by_newton_cg(max_cg_steps=budget)
    step = jax.jit(lambda x: direction.update(jax.grad(fun)(x), direction.init(x), x, value_fn=fun))
    for _ in range(8):
        products.clear()
        x = x - step(x)[0]
        jax.effects_barrier()
        assert 0 < len(products) <= budget
