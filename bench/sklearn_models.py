"""The mixture, the SVM and the lasso beside scikit-learn and others, at equal accuracy, in float64.

python bench/sklearn_models.py [mixture] [linear] [kernel] [lasso] [a9a]

The mixtures take the same steps from the same start. For the others, the peer runs at the stated
tolerance, and its error is how far its objective is above the optimum, as a share. Ours then gets
the loosest `tol`, of the powers of √10, at which its own error is no larger. The lasso's
data start as each side's own arrays, and the others' as NumPy's.
"""

import argparse
import functools
import os
import time
import warnings
from pathlib import Path

import gmmx
import jax
import numpy as np
import skglm
import tables
from sklearn import datasets, linear_model, mixture, svm
from timing import print_setup, race

import optax_ext as ox

OVERVIEW = {
    "mixture, 100,000 × 16, full, 20 steps": "mixture EM, full",
    "mixture, 100,000 × 16, diag, 20 steps": "mixture EM, diagonal",
    "mixture, 100,000 × 16, full, 20 steps, beside gmmx": "mixture EM in JAX, full",
    "mixture, 100,000 × 16, diag, 20 steps, beside gmmx": "mixture EM in JAX, diagonal",
    "one lasso, 10,000 × 500, `l1_max` / 10": "one lasso fit, tall",
    "one lasso, 300 × 5,000, `l1_max` / 10": "one lasso fit, wide",
    "linear SVM, 50,000 × 100, C=1, tol=0.1": "linear SVM",
    "RBF SVM, 2,000 × 20, 16 values of C, tol=0.001": "RBF SVM, 16 values of C",
    "lasso path of 100, 300 × 5,000, tol=0.0001": "lasso path, wide",
    "lasso path of 100, 10,000 × 500, tol=0.0001": "lasso path, tall",
}


def compare(title, ours, peer, errors, rounds=3, peer_name="scikit-learn"):
    results = race({"ours": (tuple, lambda _: ours()), "peer": (tuple, lambda _: peer())}, rounds)
    (_, seconds, found), (_, theirs, other) = results.values()
    cells = [seconds, theirs, *(f"{np.max(error):.0e}" for error in errors(found, other))]
    tables.show("models", ["Problem", "Ours, s", "Peer, s", "Our error", "Peer's"], {title: cells})
    if title in OVERVIEW:
        tables.speed_up(OVERVIEW[title], peer_name, theirs / seconds)


def compare_at_equal_error(title, ours, peer, error, peer_error, scale, **options):
    """`ours(tol)` may solve a batch, in which each member has its own `scale` and error."""
    wanted, tol = np.maximum(peer_error(peer()), 1e-12), np.array(scale) / 10
    while np.any(short := (error(ours(tol)) > wanted) & (tol > 1e-13 * scale)):
        tol = np.where(short, tol / 10**0.5, tol)
    compare(title, lambda: ours(tol), peer, lambda a, b: (error(a), peer_error(b)), **options)


def mixtures():
    random, (rows, width, count), steps = np.random.default_rng(0), (100_000, 16, 8), 20
    labels = random.integers(count, size=rows)
    shapes = np.eye(width) + random.normal(size=(count, width, width)) / 8
    x = np.einsum("nij,nj->ni", shapes[labels], random.normal(size=(rows, width)))
    x += random.normal(size=(count, width))[labels]
    ones = {"full": np.tile(np.eye(width), (count, 1, 1)), "tied": np.eye(width)}
    ones |= {"diag": np.ones((count, width)), "spherical": np.ones(count)}

    def errors(found, other):
        return abs(found.value / rows / other.score(x) - 1), 0

    for kind, identity in ones.items():
        start = ox.models.Mixture(np.full(count, 1 / count), x[:count], identity)
        given = dict(zip(["weights_init", "means_init", "precisions_init"], start, strict=True))
        peer = mixture.GaussianMixture(
            count,
            covariance_type=kind,
            tol=0,
            max_iter=steps,
            init_params="random_from_data",
            **given,
        )
        keywords = {"init": start, "covariance": kind, "tol": 0.0, "max_steps": steps}
        ours = functools.partial(ox.models.gaussian_mixture, x, count, **keywords)
        title = f"mixture, 100,000 × 16, {kind}, {steps} steps"
        compare(title, ours, functools.partial(peer.fit, x), errors)
        if kind in ("full", "diag"):
            with jax.enable_x64(False):
                beside_gmmx(kind, *jax.tree.map(np.float32, (x, start)), steps)


def beside_gmmx(kind, x, start, steps):
    """In JAX's default mode and in float32, which is all that gmmx takes."""
    keywords = {"init": start, "covariance": kind, "tol": 0.0, "max_steps": steps}
    ours = functools.partial(ox.models.gaussian_mixture, x, len(start.weights), **keywords)
    weights, means, covariances = start
    first = gmmx.GaussianMixtureModelJax.from_squeezed(means, covariances, weights, kind)
    fitter, own = gmmx.EMFitter(max_iter=steps, tol=0), jax.device_put(x)

    def errors(found, other):
        return abs(found.value / other.score_samples(own).sum() - 1), 0

    title = f"mixture, 100,000 × 16, {kind}, {steps} steps, beside gmmx"
    compare(title, ours, lambda: fitter.fit(own, first).gmm, errors, peer_name="gmmx")


def linear():
    random = np.random.default_rng(0)
    x = random.normal(size=(50_000, 100)) / 10
    y = np.sign(x @ random.normal(size=100) + 0.3 + random.normal(size=len(x)) / 2)

    def one(cost, tol):
        best = float(ox.models.svm(x, y, C=cost, tol=1e-7 * cost).value)

        def error(w, b):
            return (w @ w / 2 + cost * np.maximum(1 - y * (x @ w + b), 0).sum()) / best - 1

        peer = svm.LinearSVC(loss="hinge", C=cost, tol=tol, max_iter=10**5, random_state=0)
        compare_at_equal_error(
            f"linear SVM, 50,000 × 100, C={cost:g}, tol={tol:g}",
            lambda tol: ox.models.svm(x, y, C=cost, tol=tol),
            lambda: peer.fit(x, y),
            lambda fit: error(np.asarray(fit.params.coef), float(fit.params.intercept)),
            lambda fit: error(fit.coef_[0], fit.intercept_[0]),
            best,
        )

    for cost, tol in [(1.0, 0.1), (1.0, 1e-4), (30.0, 0.1)]:
        one(cost, tol)


def kernel():
    x, y = datasets.make_classification(2000, 20, n_informative=10, flip_y=0.05, random_state=0)
    costs, signs = np.logspace(-2, 3, 16), 2 * y - 1
    ours = jax.jit(jax.vmap(lambda C, tol: ox.models.svm(x, y, C=C, kernel="rbf", tol=tol)))
    best = ours(costs, 1e-10 * ours(costs, None).value)
    matrix = np.exp(-float(best.params.kernel.gamma[0]) * ((x[:, None] - x) ** 2).sum(axis=2))

    def error(duals, intercepts):
        margins = duals @ matrix
        hinges = np.maximum(1 - signs * (margins + intercepts[:, None]), 0).sum(axis=1)
        return ((duals * margins).sum(axis=1) / 2 + costs * hinges) / best.value - 1

    def peer_error(fits):
        duals = np.zeros((len(costs), len(x)))
        for own, fit in zip(duals, fits, strict=True):
            own[fit.support_] = fit.dual_coef_[0]
        return error(duals, np.array([fit.intercept_[0] for fit in fits]))

    for tol in (1e-3, 1e-5):
        compare_at_equal_error(
            f"RBF SVM, 2,000 × 20, 16 values of C, tol={tol:g}",
            functools.partial(ours, costs),
            lambda tol=tol: [svm.SVC(C=C, tol=tol).fit(x, y) for C in costs],
            lambda fit: error(np.asarray(fit.params.dual_coef), np.asarray(fit.params.intercept)),
            peer_error,
            np.asarray(best.value),
        )


def a9a():
    """With default settings, once each. The errors are those on the test set."""
    folder = Path(os.environ.get("OPTAX_EXT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    files = [folder / "libsvm" / name for name in ("a9a.gz", "a9a.t.gz")]
    x, y, new, labels = datasets.load_svmlight_files(files)
    x, new = x.toarray(), new.toarray()
    for name in ("linear", "rbf"):
        start = time.perf_counter()
        ours = jax.block_until_ready(ox.models.svm(x, y, kernel=name)).params
        middle, peer = time.perf_counter(), svm.SVC(kernel=name).fit(x, y)
        seconds = middle - start, time.perf_counter() - middle
        wrong = [int(np.sum(model.predict(new) != labels)) for model in (ours, peer)]
        header = ["Kernel", "Ours, s", "LIBSVM, s", f"Our test errors, of {len(new):,}", "LIBSVM's"]
        tables.show("a9a", header, {name: [*seconds, *wrong]})


def lasso_problem(rows, width):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, width))
    for j in range(1, width):  # Neighbours have a correlation of 0.6.
        x[:, j] = 0.6 * x[:, j - 1] + 0.8 * x[:, j]
    y = x[:, :: width // 25] @ random.normal(size=25) + 2 * random.normal(size=rows)
    return np.asfortranarray(x - x.mean(axis=0)), y - y.mean()


def beside_the_faster(title, x, y, l1, fit, peers):
    """`fit(x, y, l1)` is ours, and each peer returns coefficients in the same shape."""
    own = jax.device_put((x, y))
    best = fit(*own, l1, intercept=False)

    def error(coef):
        values = np.mean((y - coef @ x.T) ** 2, axis=-1) / 2 + l1 * np.abs(coef).sum(axis=-1)
        return np.max(values / best.value - 1)

    times = race({name: (tuple, lambda _, run=run: run()) for name, run in peers.items()}, 1)
    faster = min(peers, key=lambda name: times[name][1])
    compare_at_equal_error(
        title,
        lambda tol: fit(*own, l1, intercept=False, tol=tol),
        peers[faster],
        lambda found: error(np.asarray(found.params.coef)),
        error,
        float(np.max(best.value)),
        peer_name="the faster of scikit-learn and skglm",
    )


def lasso():
    def path(rows, width, tol):
        x, y = lasso_problem(rows, width)
        l1 = np.asarray(ox.models.lasso_path(x, y, intercept=False, max_steps=1).aux.l1)
        peers = {
            "scikit-learn": lambda: (
                linear_model.lasso_path(x, y, alphas=l1, tol=tol, max_iter=10**5)[1].T
            ),
            "skglm": lambda: skglm.Lasso(fit_intercept=False, tol=tol).path(x, y, l1)[1].T,
        }
        title = f"lasso path of 100, {rows:,} × {width:,}, tol={tol:g}"
        beside_the_faster(title, x, y, l1, ox.models.lasso_path, peers)

    def one(rows, width, divisor):
        x, y = lasso_problem(rows, width)
        l1 = np.abs(y @ x).max() / rows / divisor
        models = {
            "scikit-learn": linear_model.Lasso(l1, fit_intercept=False, max_iter=10**5),
            "skglm": skglm.Lasso(l1, fit_intercept=False),
        }
        peers = {name: lambda model=model: model.fit(x, y).coef_ for name, model in models.items()}
        title = f"one lasso, {rows:,} × {width:,}, `l1_max` / {divisor}"
        beside_the_faster(title, x, y, l1, ox.models.lasso, peers)

    for shape in [(10_000, 500), (300, 5000)]:
        for divisor in (10, 100):
            one(*shape, divisor)
    for rows, width in [(10_000, 500), (2000, 1000), (1000, 1000), (300, 5000)]:
        path(rows, width, 1e-4)
    path(300, 5000, 1e-6)


def main():
    parts = {"mixture": mixtures, "linear": linear, "kernel": kernel, "lasso": lasso, "a9a": a9a}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    chosen = parser.parse_args().parts or parts
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # The peers warn of a fixed number of steps.
    print_setup("scikit-learn", "skglm", "gmmx")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
