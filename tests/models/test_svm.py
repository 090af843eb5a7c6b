import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_svmlight_file
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.svm import SVC
from support import QUICK_IN_FLOAT32, assert_close, rounded, slow

import optax_ext as ox
from optax_ext.models import svm

pytestmark = pytest.mark.usefixtures("quick_compilation")


def sample(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    y = x[:, 0] + x[:, 1] ** 2 / 2 + random.normal(size=rows) / 2 > 0.8
    return x + 0.5, y.astype(int)


def loaded(path, width):
    x, y = load_svmlight_file(path, n_features=width)
    return rounded(x.toarray()), y


@QUICK_IN_FLOAT32
def test_heart_scale_has_libsvms_objective_and_intercept(data, dtype):
    fit = svm(*loaded(data / "libsvm/heart_scale", 13))
    assert fit.success
    assert_close((fit.value, fit.params.intercept), (92.4734, 1.0491), 3e-4)


@pytest.mark.slow
def test_a9a_has_libsvms_test_accuracy(data, optimised_compilation):
    x, y = loaded(data / "libsvm/a9a.gz", 123)
    new, labels = loaded(data / "libsvm/a9a.t.gz", 123)
    fit = svm(x, y)
    assert fit.success
    # LIBSVM's count, which `bench/sklearn_models.py a9a` takes a minute to find.
    assert np.sum(fit.params.predict(new) == labels) == pytest.approx(13835, abs=3)


def laplacian(a, b):
    return jnp.exp(-jnp.abs(a - b).sum() / 4)


@pytest.mark.parametrize(
    ("rows", "ours", "theirs"),
    [
        slow(300, {}, {"kernel": "linear"}),
        (1500, {}, {"kernel": "linear"}),
        (300, {"kernel": "rbf"}, {}),
        slow(4100, {"kernel": "rbf", "gamma": 0.1}, {}),
        (300, {"kernel": "poly", "degree": 2, "coef0": 1.0}, {}),
        (300, {"kernel": laplacian}, {"kernel": laplacian_kernel}),
    ],
)
def test_defaults_agree_with_a_tightly_converged_libsvm(rows, ours, theirs, x64):
    (x, y), new = sample(rows), sample(70, seed=1)[0]
    fit, peer = svm(x, y, C=2.0, **ours), SVC(C=2.0, tol=1e-8, **ours | theirs).fit(x, y)
    assert fit.success
    assert_close(fit.params.decision_function(new), peer.decision_function(new), 2e-4)
    assert_close(fit.params.intercept, peer.intercept_[0], 2e-4)
    np.testing.assert_array_equal(fit.params.predict(new), peer.predict(new))
    assert np.flatnonzero(fit.params.dual_coef).tolist() == sorted(peer.support_)

    margins, duals = fit.params.decision_function(x), fit.params.dual_coef
    square, hinge = duals @ margins / 2, 2 * np.maximum(1 - (2 * y - 1) * margins, 0).sum()
    assert_close(
        (fit.value, fit.residual), (square + hinge, 2 * square + hinge - abs(duals).sum()), 1e-8
    )
    assert abs(duals.sum()) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "kernel"), [(200, "rbf"), (1200, "linear")])
def test_folds_and_costs_under_vmap_in_float32(rows, kernel):
    (x, y), costs = sample(rows), np.array([0.01, 1, 100])
    folds = np.arange(rows) % 3 != np.arange(3)[:, None]
    fits = jax.vmap(lambda C, fold: svm(rounded(x + 100), y, C=C, weights=fold, kernel=kernel))(
        costs, folds
    )
    assert fits.success.all()
    found = jax.vmap(lambda model: model.decision_function(x + 100))(fits.params)
    for margins, cost, fold in zip(found, costs, folds, strict=True):
        peer = SVC(C=cost, kernel=kernel, tol=1e-6).fit(x[fold], y[fold])
        assert_close(margins, peer.decision_function(x), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 2])
def test_features_of_very_unlike_sizes(copies, x64):
    x, y = load_breast_cancer(return_X_y=True)
    fit = svm(np.tile(x, (copies, 1)), np.tile(y, copies), C=1 / copies)
    hinges = np.maximum(1 - (2 * y - 1) * fit.params.decision_function(x), 0)
    assert fit.success
    assert abs(fit.params.dual_coef.sum()) < 1e-10
    assert_close(fit.params.coef @ fit.params.coef + hinges.sum(), abs(fit.params.dual_coef).sum())


@pytest.mark.slow
def test_a_gap_that_rounding_keeps_wide_is_no_success():
    x, y = load_breast_cancer(return_X_y=True)
    for cost in (1.0, 1e3, 1e6):
        fit = svm(rounded(x / x.std(axis=0)), y, C=cost)
        assert fit.status == (
            ox.Status.CONVERGED if fit.residual < 2e-3 * fit.value else ox.Status.STALLED
        )


def test_a_hard_margin_and_traced_faults():
    x, y = jnp.array([[0.0, 0], [1, 0.5], [3, 0.5], [5, 1]]), jnp.array([-1.0, -1, 1, 1])
    fit = jax.jit(lambda x, y, C: svm(x, y, C=C))
    hard = fit(x, y, 1e10)
    assert hard.success
    assert_close((hard.params.coef, hard.params.intercept), (np.array([1, 0]), -2))
    assert fit(x.at[0, 0].set(np.nan), y, 1.0).status == ox.Status.NONFINITE
    for labels, cost in [(y * y, 1.0), (y / 2, 1.0), (y.at[0].set(0), 1.0), (y, -1.0)]:
        assert fit(x, labels, cost).status == ox.Status.INVALID_INPUT


@pytest.mark.slow
def test_derivatives_in_the_cost_and_the_kernels_width(x64):
    (x, y), new = sample(60), sample(3, seed=1)[0]

    def outputs(settings):
        fit = svm(x, y, C=settings[0], kernel="rbf", gamma=settings[1], tol=1e-11)
        return jnp.append(fit.params.decision_function(new), fit.value)

    at = np.array([2.0, 0.3])
    expected = [(outputs(at + step) - outputs(at - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_close(jax.jacrev(outputs)(at).T, np.array(expected), 1e-4)


@pytest.mark.slow
def test_a_large_kernel_problem_holds_no_square_matrix():
    x, y = sample(20_000)
    compiled = jax.jit(lambda x: svm(x, y, kernel="rbf")).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 4 * len(x)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"x": [[0], [1], [np.inf]]}, ValueError, "x has inf in row 2"),
        ({"y": [0, 1]}, ValueError, r"y must have shape \(3,\)"),
        ({"y": [1, 1, 1]}, ValueError, "two classes"),
        ({"weights": [0, 1, 1]}, ValueError, "two classes"),
        ({"C": 0}, ValueError, "C must be a finite number above 0"),
        ({"kernel": "sigmoid"}, ValueError, "kernel must be one of"),
        ({"gamma": 1.0}, ValueError, 'gamma is for kernel="rbf"'),
        ({"kernel": lambda a, b: a * b}, ValueError, "one number for two rows"),
    ],
)
def test_bad_input(given, error, words):
    with pytest.raises(error, match=words):
        svm(**{"x": np.eye(3), "y": [0, 1, 1]} | given)


def test_a_tiny_cost_gives_the_constant_model_of_the_larger_class():
    x, y = sample(1500)
    fit = svm(x, y, C=1e-8)
    assert fit.success
    assert_close((fit.params.intercept, fit.value / 1e-8), (-1, 2 * y.sum()), 1e-4)


def test_a_run_that_is_cut_short_has_its_models_value_and_a_true_bound():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 40))
    y = (x[:, 0] + random.normal(size=1500) > 0.5).astype(int)
    fit = svm(x, y, max_steps=1, history=True)
    assert fit.status == ox.Status.MAX_STEPS
    assert abs(fit.params.dual_coef.sum()) > 0.01
    hinge = np.maximum(1 - (2 * y - 1) * (x @ fit.params.coef + fit.params.intercept), 0)
    objective = fit.params.coef @ fit.params.coef / 2 + hinge.sum()
    assert_close((fit.value, fit.history.value[-1]), (objective, objective), 1e-8)
    peer = SVC(kernel="linear").fit(x, y)
    dual = np.abs(peer.dual_coef_).sum() - (peer.coef_**2).sum() / 2
    assert fit.value - fit.residual <= dual


def test_a_fit_that_rounding_stalls_reports_the_objective_of_its_model():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(60, 2)), 1.7e9 + random.integers(1000, size=60)]
    x[0, 2] = 0  # A missing time.
    signs = np.sign(x[:, 0] + random.normal(size=60))
    fit = ox.models.svm(x, signs)
    coef, intercept = fit.params.coef, fit.params.intercept
    expected = coef @ coef / 2 + np.maximum(1 - signs * (x @ coef + intercept), 0).sum()
    np.testing.assert_allclose(fit.value, expected, 1e-6)
