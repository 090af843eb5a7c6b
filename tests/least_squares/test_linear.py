import jax
import jax.numpy as jnp
import nist
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from problems import status
from sklearn.linear_model import Ridge
from support import QUICK_IN_FLOAT32, assert_close, rounded

import optax_ext as ox

lstsq = ox.models.lstsq


def regression(rows=30, columns=4, seed=0):
    random = np.random.default_rng(seed)
    return (
        random.normal(size=(rows, columns)),
        random.normal(size=(rows, 2)),
        random.uniform(0.1, 3, rows),
    )


@pytest.mark.slow
def test_matches_nist_in_jaxs_default_mode(data):
    paths = sorted((data / "nist" / "linear").glob("*.dat"))
    assert len(paths) == 11
    for path in paths:
        problem = nist.linear(path)
        fit = lstsq(problem.x, problem.y)
        assert fit.success, path.stem
        assert nist.digits(fit.params, problem.params) >= 7, path.stem
        assert nist.digits(fit.aux.standard_errors, problem.standard_errors) >= 6, path.stem


@QUICK_IN_FLOAT32
@pytest.mark.parametrize("l2", [0.0, 2.5])
def test_weights_ridge_and_targets_match_scikit_learn(l2, dtype):
    x, y, weights = regression()
    fit = lstsq(rounded(x), rounded(y), weights=weights, l2=l2)
    expected = Ridge(alpha=l2, fit_intercept=False).fit(x, y, weights).coef_.T
    assert fit.params.dtype == dtype
    assert_close(fit.params, expected)
    squares = weights @ (x @ expected - y) ** 2
    assert_close(fit.value, (squares.sum() + l2 * np.sum(expected**2)) / 2)
    gram = x.T * weights @ x
    inverse = np.linalg.inv(gram + l2 * np.eye(4))
    covariance = (
        squares[:, None, None] / (30 - np.trace(inverse @ gram)) * (inverse @ gram @ inverse)
    )
    assert_close(fit.aux.covariance, covariance)
    assert_close(fit.aux.standard_errors, np.sqrt(np.diagonal(covariance, 0, 1, 2)).T)


def test_a_zero_weight_leaves_its_row_out():
    x, y, _ = regression()
    assert_close(lstsq(x, y, weights=np.arange(30) < 20)[:3], lstsq(x[:20], y[:20])[:3])


@pytest.mark.slow
def test_dependent_columns_give_the_shortest_solution(dtype):
    a = np.arange(1.0, 6)
    fit = lstsq(rounded(np.stack([a, 2 * a], axis=1)), rounded(a))
    assert (status(fit), fit.aux.rank) == ("CONVERGED", 1)
    assert_close(fit.params, np.array([0.2, 0.4]))

    @given(st.integers(0, 1000), st.integers(0, 4), st.sampled_from([(9, 5), (4, 7)]))
    def check(seed, rank, shape):
        random = np.random.default_rng(seed)
        x = random.integers(-3, 4, (shape[0], rank)) @ random.integers(-3, 4, (rank, shape[1]))
        y = random.normal(size=shape[0])
        fit = lstsq(rounded(x), rounded(y))
        assert (status(fit), fit.aux.rank) == ("CONVERGED", np.linalg.matrix_rank(x))
        assert_close(fit.params, np.linalg.pinv(x, 1e-10) @ y, 1e-3 if dtype == "float32" else 1e-9)

    check()


def test_the_rank_does_not_depend_on_units():
    x, y, _ = regression()
    units = np.array([1e-12, 1, 1e12, 1e3])
    assert_close(
        lstsq(rounded(x * units), rounded(y)).params * units[:, None], np.linalg.lstsq(x, y)[0]
    )


def test_an_exact_fit_has_unknown_errors():
    assert lstsq(np.eye(2), [1, 2]).aux.standard_errors.tolist() == [np.inf, np.inf]


@pytest.mark.slow
def test_derivatives_match_finite_differences(x64):
    def outcome(x, y, weights, l2):
        fit = lstsq(x, y, weights=weights, l2=l2)
        return fit.params, fit.value, fit.aux.standard_errors

    check_grads(jax.jit(outcome), (*regression(8, 3), 0.5), order=1, eps=1e-6)
    # With more columns than rows, the shortest solution turns with the rows.
    check_grads(jax.jit(lambda x, y: lstsq(x, y).params), regression(3, 5)[:2], order=1, eps=1e-6)


@pytest.mark.slow
def test_runs_under_vmap_and_reports_bad_traced_data():
    x, y, weights = regression()
    targets = np.stack([y[:, 0], y[:, 0], y[:, 0] * np.nan])
    fits = jax.vmap(lambda y, w: lstsq(x, y, weights=w))(
        targets, jnp.stack([weights, -weights, weights])
    )
    assert fits.status.tolist() == [
        ox.Status.CONVERGED,
        ox.Status.INVALID_INPUT,
        ox.Status.NONFINITE,
    ]
    assert_close(fits.params[0], lstsq(x, y[:, 0], weights=weights).params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(3)}, r"x must have shape \(rows, columns\)"),
        ({"y": np.ones(4)}, "x has 3 rows"),
        ({"y": [1, np.nan, 2]}, "y has nan in row 1"),
        ({"x": [[1], [2], [np.inf]]}, "x has inf in row 2, which is not finite"),
        ({"y": [np.inf, -np.inf, 2]}, "y has inf in row 0"),
        ({"x": [["a"], ["b"], ["c"]]}, "x must hold real numbers"),
        ({"weights": [1, 1, -1]}, "row 2 has -1"),
        ({"weights": [0, 0, 0]}, "all are 0"),
        ({"weights": [1, 1]}, "weights must have shape"),
        ({"l2": -1}, "l2 must be"),
        ({"x": np.ones((3, 10_001))}, "at most 10,000"),
    ],
)
def test_names_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lstsq(**{"x": np.ones((3, 1)), "y": np.ones(3)} | changes)


def test_finite_data_may_have_an_infinite_sum():
    x = np.full((3, 1), 6e4, np.float16)
    assert_close(lstsq(x, np.full(3, 3e4)).params, [0.5])


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [1000, 200_000])
def test_the_rank_and_the_accuracy_do_not_fall_with_the_rows(num_rows):
    seconds = np.linspace(0, 86_400, num_rows)
    fit = ox.models.lstsq(rounded(np.vander(1.7e9 + seconds, 2)), rounded(seconds / 8640))
    assert fit.params[0] == pytest.approx(1 / 8640, rel=1e-2)
    assert (
        ox.models.lstsq(rounded(np.ones((num_rows, 2)) * [1, 0.3]), rounded(seconds)).aux.rank == 1
    )


def test_a_constant_column_beside_the_intercept_is_dependent_in_float64():
    y = np.linspace(0, 1, 1000)
    for constant in [np.float32(0.3), *np.random.default_rng(0).random(50)]:
        fit = ox.models.lstsq(np.ones((1000, 2)) * [1, constant], y)
        np.testing.assert_allclose(
            fit.params, np.array([1, constant]) / (2 + 2 * float(constant) ** 2)
        )


@pytest.mark.slow
def test_derivatives_do_not_square_the_condition_number():
    x = np.vander(np.linspace(0, 1, 50), 7)
    found = jax.grad(lambda y: ox.models.lstsq(rounded(x), y).params[0])(jnp.ones(50))
    np.testing.assert_allclose(found, np.linalg.pinv(x)[0], atol=0.3)  # Its entries reach 142.
