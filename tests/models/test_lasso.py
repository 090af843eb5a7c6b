import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import linear_model
from support import QUICK_IN_FLOAT32, assert_close, rounded, slow

import optax_ext as ox
from optax_ext.models import lasso, lasso_path

pytestmark = pytest.mark.usefixtures("quick_compilation")
SHAPES = [(300, 20), (40, 120), (400, 150)]


def sample(rows, width, seed=0):
    random = np.random.default_rng(seed)
    x = (random.normal(size=(rows, width)) + random.normal(size=(rows, 1))) + 3
    return x * random.uniform(0.3, 3, width), x[:, :5] @ [2, -1, 1, 0.5, -3] + random.normal(
        size=rows
    )


@QUICK_IN_FLOAT32
@pytest.mark.parametrize("shape", [*SHAPES[:2], slow(SHAPES[2])])
def test_matches_scikit_learn_with_the_same_zeros(shape, dtype):
    for seed, (l1, l2) in enumerate([(0.3, 0.0), (0.03, 0.0), (0.1, 0.2), (99.0, 0.0)]):
        x, y = sample(*shape, seed)
        weights = np.random.default_rng(seed).integers(3, size=len(x))
        fit = lasso(rounded(x), rounded(y), l1, l2=l2, weights=weights)
        peer = linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6)
        peer.fit(x.repeat(weights, axis=0), y.repeat(weights))
        assert fit.success
        close = 3e-3 if dtype == "float32" else 1e-6
        assert_close(
            (*fit.params, fit.params.predict(x)),
            (peer.coef_, peer.intercept_, peer.predict(x)),
            close,
        )
        np.testing.assert_array_equal(fit.params.coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize("shape", [(1100, 320), (20, 400)])
def test_many_raw_columns_give_scikit_learns_fit_from_any_start(shape):
    """The first computes rows of XᵀX as they enter. The second's CG works on the support alone."""
    x, y = sample(*shape)
    x += np.logspace(0, 8, shape[1])
    weights = np.random.default_rng(0).integers(3, size=len(x))
    centred = (x - x[0]).repeat(weights, axis=0), y.repeat(weights)
    start = ox.models.LinearModel(np.zeros(shape[1]), 0.0)
    for l1, l2 in [(0.003, 0.0), (0.3, 0.0), (0.001, 0.1)]:
        fit = lasso(x, y, l1, l2=l2, weights=weights, init=start)
        peer = linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12, max_iter=10**6)
        peer.set_params(precompute=shape[0] > shape[1])
        assert fit.success
        assert_close(fit.params.coef, peer.fit(*centred).coef_, 1e-5)
        start = fit.params
    at_most = lasso(x, y, fit.aux.l1_max, weights=weights, init=start).params.coef
    assert np.abs(at_most).max() < 1e-9
    assert lasso(x, y, 0.999 * fit.aux.l1_max, weights=weights, init=start).params.coef.any()


@pytest.mark.parametrize("shape", [SHAPES[0], slow(SHAPES[1])])
def test_a_path_matches_scikit_learns_and_its_gaps_bound_the_error(shape, x64):
    x, y = sample(*shape)
    l1, coefs, _ = linear_model.lasso_path(x, y, tol=1e-13, max_iter=10**6)
    path = lasso_path(x, y, intercept=False)
    assert path.success.all()
    assert_close((path.aux.l1, path.params.coef), (l1, coefs.T))

    def values(coef):
        return np.mean((y - coef @ x.T) ** 2, axis=1) / 2 + l1 * np.abs(coef).sum(axis=1)

    rough = jax.tree.map(
        lambda leaf: leaf[::-1], lasso_path(x, y, l1[::-1], intercept=False, tol=0.1)
    )
    assert_close(rough.value, values(rough.params.coef), 1e-10)
    assert np.all(rough.value - rough.residual <= values(coefs.T) + 1e-10)
    assert 1e-3 < rough.residual.max() <= 0.1


@pytest.mark.slow
def test_no_penalty_is_least_squares_and_degenerate_columns_do_no_harm(dtype):
    x, y = sample(50, 6)
    x[:, 1], x[:, 2] = 0.1, 0
    fits = jax.vmap(lambda l1: lasso(rounded(x), rounded(y), l1))(jnp.array([0.0, 1e-30, -1.0]))
    assert fits.status.tolist() == [ox.Status.CONVERGED] * 2 + [ox.Status.INVALID_INPUT]
    expected = np.linalg.lstsq(x - x.mean(axis=0), y, rcond=1e-9)[0]
    assert_close(fits.params.coef[:2], np.stack([expected] * 2), 1e-4)
    assert not fits.params.coef[:2, 1:3].any()
    twice = lasso(rounded(np.hstack([x, x])), rounded(y), 0.1)
    assert twice.success
    assert_close(twice.params.predict(np.hstack([x, x])), lasso(x, y, 0.1).params.predict(x), 1e-3)
    assert jax.jit(lasso)(x * np.nan, y, 0.1).status == ox.Status.NONFINITE


def test_dependent_columns_without_a_penalty_reach_least_squares():
    rows, width = SHAPES[0]
    for seed in range(20):
        random = np.random.default_rng(seed)
        x = np.hstack([np.eye(4)[random.integers(4, size=rows)] for _ in range(width // 4)])
        y = random.normal(size=rows) + seed % 2 * x[:, 0]
        fit = lasso(x, y, 0.0)
        assert fit.success
        assert_close(fit.params.predict(x), x @ np.linalg.lstsq(x, y)[0], 1e-6)


def test_columns_too_close_to_resolve_give_no_success_and_no_wild_fit():
    for seed in range(5):
        x, y = sample(*SHAPES[0], seed)
        x[:, -1] = x[:, -2] + 1e-9 * y
        fit = lasso(x, y, 0.0)
        assert not fit.success
        assert np.mean((y - fit.params.predict(x)) ** 2) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 8), (20, 30)])
def test_the_derivative_in_a_weight_of_zero_is_the_one_sided_difference(shape, x64):
    x, y = sample(*shape)
    weights, step = np.float64(np.arange(len(x)) > 0), 1e-6

    def outputs(weight):
        fit = lasso(x, y, 0.4, weights=jnp.asarray(weights).at[0].set(weight), tol=1e-11)
        return jnp.stack([fit.value, fit.params.coef.sum(), fit.aux.l1_max])

    at = jax.jit(lambda weight: jax.jvp(outputs, (weight,), (1.0,)))
    start, slopes = at(0.0)
    assert_close(slopes, (at(step)[0] - start) / step, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 8), (30, 600), (400, 310)])
def test_derivatives_in_the_penalty_have_their_closed_forms(shape, x64):
    x, y = sample(*shape)
    coef = np.asarray(lasso(x, y, 0.4).params.coef)
    active, expected = (x - x.mean(axis=0))[:, coef != 0], np.zeros_like(coef)
    expected[coef != 0] = -np.linalg.solve(active.T @ active / len(x), np.sign(coef[coef != 0]))

    def outputs(l1):
        fit = lasso(x, y, l1)
        return fit.params.coef @ np.arange(shape[1]), fit.value

    assert_close(jax.jacrev(outputs)(0.4), (expected @ np.arange(shape[1]), np.abs(coef).sum()))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"y": [1, np.nan, 3]}, "y has nan in row 1"),
        ({"y": np.ones((3, 1))}, r"y must have shape \(3,\)"),
        ({"l1": -1}, "l1 must be a finite number, at least 0"),
        ({"l1": [1, 2]}, "Use lasso_path"),
        ({"weights": [1, -1, 1]}, "weights must be at least 0"),
    ],
)
def test_bad_input(given, words):
    with pytest.raises(ValueError, match=words):
        lasso(**{"x": np.eye(3), "y": [1, 2, 3], "l1": 0.1} | given)
