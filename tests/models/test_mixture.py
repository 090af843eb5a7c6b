import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.mixture import GaussianMixture
from support import assert_close

import optax_ext as ox
from optax_ext.models import Mixture, gaussian_mixture

pytestmark = pytest.mark.usefixtures("quick_compilation")


def sample(rows=600, width=2, seed=0):
    random = np.random.default_rng(seed)
    labels, shapes = random.integers(3, size=rows), random.normal(size=(3, width, width)) / 3
    noise = np.einsum(
        "nij,nj->ni", np.eye(width) + shapes[labels], random.normal(size=(rows, width))
    )
    return noise + 4 * np.eye(3, width)[labels] + 10


def start(x, kind):
    eye = np.eye(x.shape[1])
    ones = {"full": np.stack([eye] * 3), "tied": eye, "diag": np.ones_like(x[:3])}
    return Mixture(np.full(3, 1 / 3), 4 * np.eye(3, x.shape[1]) + 9.5, ones.get(kind, np.ones(3)))


@pytest.mark.parametrize(
    ("kind", "rows", "width"),
    [
        ("full", 5000, 5),
        ("full", 2500, 17),  # Too wide for its products to be written out.
        ("tied", 600, 2),
        ("diag", 600, 40),
        ("spherical", 600, 2),
    ],
)
def test_matches_scikit_learn_from_the_same_start(kind, rows, width, x64):
    x, new = sample(rows, width), sample(7, width, seed=1)
    given = dict(
        zip(["weights_init", "means_init", "precisions_init"], start(x, kind), strict=True)
    )
    peer = GaussianMixture(3, covariance_type=kind, tol=1e-14, max_iter=5000, **given).fit(x)
    fit = gaussian_mixture(x, 3, init=start(x, kind), covariance=kind)
    assert fit.success
    assert_close(fit.params, Mixture(peer.weights_, peer.means_, peer.covariances_))
    assert_close(fit.value, peer.score(x) * rows, 1e-9)
    assert_close(
        tuple(fit.aux), (peer.predict_proba(x), peer.score_samples(x), peer.bic(x), peer.aic(x))
    )
    assert_close(fit.params.log_density(new), peer.score_samples(new))
    assert_close(fit.params.responsibilities(new), peer.predict_proba(new))


@pytest.mark.parametrize("distance", [30, 1e4, 1e9])
def test_narrow_components_far_apart_keep_their_variances(distance, x64):
    noise = np.random.default_rng(0).normal(size=(3, 200, 2))
    groups = noise + distance * np.arange(3)[:, None, None]
    init = Mixture(np.ones(3), groups[:, 0], np.ones((3, 2)))
    fit = gaussian_mixture(groups.reshape(-1, 2), 3, init=init, covariance="diag", reg_covar=0.0)
    assert fit.success
    np.testing.assert_allclose(
        fit.params.covariances, groups.var(axis=1), rtol=1e-11 * distance**0.5
    )


def many_groups(distance, spread=1.0):
    """Six groups of 1,500 rows, enough for the M step to try raw moments."""
    random = np.random.default_rng(0)
    shapes = np.eye(3) + random.normal(size=(6, 3, 3)) / 4
    shapes[:, :, 2] = shapes[:, :, 1] + spread * (shapes[:, :, 2] - shapes[:, :, 1])
    centres = distance * np.vstack([np.eye(3), -np.eye(3)])
    groups = random.normal(size=(6, 1500, 3)) @ shapes + centres[:, None]
    return groups, Mixture(np.full(6, 1 / 6), centres, np.tile(np.eye(3), (6, 1, 1)))


def test_many_weighted_components_take_scikit_learns_steps(x64):
    groups, init = many_groups(3)
    x, weights = groups.reshape(-1, 3), np.random.default_rng(1).integers(3, size=9000)
    given = dict(zip(["weights_init", "means_init", "precisions_init"], init, strict=True))
    with pytest.warns(match="did not converge"):
        peer = GaussianMixture(6, tol=0, max_iter=8, **given).fit(x.repeat(weights, axis=0))
    fit = gaussian_mixture(x, 6, weights=weights, init=init, tol=0.0, max_steps=8, reg_covar=1e-6)
    assert_close(fit.params, Mixture(peer.weights_, peer.means_, peer.covariances_), 1e-11)


# The last two start wide, so that the step itself must find that its moments cancelled.
@pytest.mark.parametrize(
    ("distance", "spread", "variance"),
    [(20, 1, 1), (1e7, 1, 1), (1e7, 1, 1e11), (30, 1e-4, 1)],
)
def test_full_covariances_keep_their_narrowest_direction(distance, spread, variance, x64):
    groups, init = many_groups(distance, spread)
    init = init._replace(covariances=variance * init.covariances)
    keywords = {"weights": np.ones(9000), "tol": 0.0, "max_steps": 1, "reg_covar": 0.0}
    fit = gaussian_mixture(groups.reshape(-1, 3), 6, init=init, **keywords)
    exact = np.linalg.eigvalsh([np.cov(group.T, bias=True) for group in groups])
    np.testing.assert_allclose(np.linalg.eigvalsh(fit.params.covariances), exact, 1e-8, 5e-14)


@pytest.mark.slow
def test_many_components_converge_and_have_derivatives(x64):
    x = many_groups(5)[0].reshape(-1, 3)

    def trace(scale):
        fit = gaussian_mixture(scale * x, 6, reg_covar=0.0, num_restarts=2)
        return jnp.trace(fit.params.covariances.sum(axis=0)), fit.success

    (value, success), derivative = jax.value_and_grad(trace, has_aux=True)(2.0)
    assert success
    assert_close(derivative, value)  # The value is quadratic in the scale.


@pytest.mark.slow
@pytest.mark.parametrize("seed", [7, 20, 28])
def test_a_regularised_fit_that_attracts_its_neighbours_is_no_saddle(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(300, 2)) + 2 * random.normal(size=(3, 2))[random.integers(3, size=300)]
    fit = gaussian_mixture(x, 4, reg_covar=0.05)
    assert fit.success
    weights, means, covariances = (np.asarray(part, float) for part in fit.params)
    moved = weights / weights.sum(), means + random.normal(size=(4, 2)) / 100
    given = dict(zip(["weights_init", "means_init"], moved, strict=True))
    given["precisions_init"] = np.linalg.inv(covariances)
    peer = GaussianMixture(4, reg_covar=0.05, tol=1e-15, max_iter=10**5, **given).fit(x)
    assert_close(fit.params, Mixture(peer.weights_, peer.means_, peer.covariances_), 1e-5)


@pytest.mark.slow
def test_integer_weights_are_repeated_rows(x64):
    x, weights = sample(), np.random.default_rng(0).integers(4, size=600)
    keywords = {"init": start(x, "full"), "history": "params", "max_steps": 400}
    weighted = gaussian_mixture(x, 3, weights=weights, **keywords)
    repeated = gaussian_mixture(x.repeat(weights, axis=0), 3, **keywords)
    assert_close(*((fit.params, fit.value, fit.aux.bic) for fit in (weighted, repeated)), 1e-9)
    assert_close(weighted.history.params.means[-1], weighted.params.means, 1e-12)


@pytest.mark.slow
def test_restarts_keep_the_best_and_folds_run_under_vmap():
    random = np.random.default_rng(0)
    centres = np.stack(np.meshgrid(range(4), range(3)), axis=2).reshape(-1, 2) * 5.0
    x = centres.repeat(30, axis=0) + random.normal(size=(360, 2))
    folds = np.arange(360) % 3 != np.arange(3)[:, None]

    def fitted(weights):
        keywords = {"covariance": "spherical", "num_restarts": 6, "accelerate": True}
        return gaussian_mixture(x, 12, key=jax.random.key(1), weights=weights, **keywords)

    fits = jax.jit(jax.vmap(fitted))(np.vstack([folds, np.full(360, -1.0)]))
    assert fits.status.tolist() == [ox.Status.CONVERGED] * 3 + [ox.Status.INVALID_INPUT]
    gaps = np.linalg.norm(fits.params.means[:3, :, None] - centres, axis=3)
    assert gaps.min(axis=1).max() < 1


@pytest.mark.slow
def test_a_variance_far_from_the_origin_does_not_cancel_in_float32():
    x = np.float32([[20000], [20001], [20002]])
    for init in (None, Mixture([1.0], [[0.0]], [[[1.0]]])):
        fit = gaussian_mixture(x, 1, init=init)
        assert fit.success
        assert_close((fit.params.means, fit.params.covariances), (20001, 2 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_components_that_collapse_stay_finite(kind):
    for scale in (1, 1e4):
        x = scale * np.float32([[0, 1], [3, 5]]).repeat([7, 3], axis=0)
        fit = gaussian_mixture(x, 3, covariance=kind)
        assert all(np.isfinite(array).all() for array in (*fit.params, *fit.aux, fit.value))
        assert_close(fit.params.weights[fit.params.means[:, 0] > scale].sum(), 0.3)
    # A run that ends like this never reaches the certificate, so only one kind compiles it.
    fit = gaussian_mixture(x, 3, covariance=kind, reg_covar=0.0, tol=None if kind == "full" else 0)
    assert fit.status == ox.Status.NONFINITE


@pytest.mark.slow
def test_derivatives_with_respect_to_the_data(x64):
    x = sample(60)

    def fitted(x):
        fit = gaussian_mixture(x, 3, covariance="diag", tol=1e-12)
        return jnp.array([fit.value, fit.params.means.max(), fit.params.weights.min()])

    step = 1e-4 * np.random.default_rng(0).normal(size=x.shape)
    change = jax.jvp(fitted, (x,), (step,))[1]
    np.testing.assert_allclose(change, (fitted(x + step) - fitted(x - step)) / 2, 1e-3, 1e-12)


@pytest.mark.slow
def test_derivatives_do_not_depend_on_the_units():
    def spread(scale):
        return gaussian_mixture(scale * sample(150) * np.array([1, 1e3]), 3).params.means.sum()

    for scale in (1.0, 1e4):
        value, derivative = jax.value_and_grad(spread)(scale)
        assert_close(derivative, value / scale, 1e-3)


def test_tied_and_diagonal_covariances_that_look_alike_must_be_named():
    mixture = Mixture([0.5, 0.5], np.zeros((2, 2)), [[2.0, 1.0], [1.0, 2.0]])
    with pytest.raises(ValueError, match='pass covariance="tied" or "diag"'):
        mixture.log_density([[0, 0]])
    assert_close(mixture.log_density([[0, 0]], "tied"), -np.log(2 * np.pi * 3**0.5))
    assert_close(mixture.log_density([[0, 0]], "diag"), -np.log(2 * np.pi * 2**0.5))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"x": [[0, 1], [np.nan, 2], [3, 4]]}, "x has nan in row 1"),
        ({"x": [0.0, 1, 2]}, r"x must have shape \(rows, features\)"),
        ({"num_components": 4}, "num_components is 4, but only 3 rows"),
        ({"weights": [1, 0, 0]}, "num_components is 2, but only 1 rows"),
        ({"weights": [1, 1]}, "weights must have shape"),
        ({"covariance": "banded"}, "covariance must be one of"),
        ({"init": Mixture([1, 1], np.eye(2), np.ones(2))}, r"covariances of shape \(2,\)"),
        ({"init": Mixture([1], np.ones((1, 2)), np.ones(1))}, "init.means must have shape"),
        ({"init": Mixture([1, 1], np.eye(2), np.ones((2, 2, 2)))}, "positive definite"),
    ],
)
def test_bad_input(given, words):
    with pytest.raises(ValueError, match=words):
        gaussian_mixture(**{"x": np.eye(3, 2), "num_components": 2} | given)
