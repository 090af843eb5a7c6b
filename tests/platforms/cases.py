"""A small run of each method, model and branch on the platform. bench/accelerator.py uses them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from solver_cases import DISTINCT, Solver, solved
from test_contract import CASES, Case, case_id

import optax_ext as ox
from optax_ext._src.compat import reductions
from optax_ext._src.models.gaussian_mixture import maximization

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 3)).astype(np.float32)
Y = (X @ [1, -2, 0] + RANDOM.normal(size=40)).astype(np.float32)
LABELS = (Y > 0).astype(np.float32)
INDICES = RANDOM.integers(16, size=(40, 3))
SIZES = np.float32([23, 31, 29, 44, 53, 38])
CHAIN = 300  # Long enough to be solved as a sparse problem on any platform.
DIFFERENCES = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(29, 30)).tocsr()


def _solver(name):
    start = jnp.zeros(5)
    return solved(name, Solver.on(name, start).whole(), start).params


def _streamed(name, options):
    optimizer = Case.of(name, options).build()
    return ox.stream(lambda w, x: jnp.sum((w - x) ** 2), jnp.ones(3), optimizer, X).params


def _learner(**options):
    learner = ox.linear_learner(ox.ftrl(0.3, l1=0.1), 16, **options)
    state, margins = learner.learn(
        learner.init(), ox.SparseRows.from_indices(INDICES, LABELS, values=X)
    )
    return learner.params(state), margins


def _embedding():
    table = ox.embedding_table(ox.adagrad(0.1))
    state = table.init(jnp.asarray(X))
    ids = jnp.array([3, 5, 3])
    return table.params(table.update(state, ids, table.lookup(state, ids)))


def _large():
    centres = jnp.linspace(-1, 1, reductions.MIN_ENTRIES + 3)
    return ox.minimize(lambda x: jnp.cosh(x - centres).sum(), 0 * centres, ox.lbfgs()).params


def _many_components():
    centres = 5 * np.arange(maximization.MIN_SHARING_COMPONENTS, dtype=np.float32)[:, None, None]
    noise = np.random.default_rng(1).normal(size=(len(centres), maximization.MIN_SHARING_ROWS, 2))
    x = np.float32(centres + noise).reshape(-1, 2)
    return models.gaussian_mixture(x, len(centres), tol=1e-4).value


def _chain():
    optimizer = ox.interior_point(eq=lambda x: jnp.sin(x[1:]) - x[:-1] / 2, lower=-1.0)
    return ox.minimize(lambda x: jnp.sum((x - 0.5) ** 2), jnp.zeros(CHAIN), optimizer).params


models = ox.models
RUNS = {
    **{name: functools.partial(_solver, name) for name in DISTINCT},
    **{case_id(case): functools.partial(_streamed, *case) for case in CASES},
    "sweep": lambda: ox.sweep(lambda a: jnp.sin(a * X).sum(), [1.0, 2.0, 3.0]),
    "learner": _learner,
    "learner-normalized": functools.partial(_learner, normalize=True),
    "learner-batches": functools.partial(_learner, batch_size=8),
    "embedding_table": _embedding,
    "lbfgs-large": _large,
    "interior_point-sparse": _chain,
    "best_subset": lambda: models.best_subset(X, Y, 2).value,
    "curve_fit": lambda: models.curve_fit(lambda w, x: x @ w, jnp.zeros(3), X, Y).params,
    "gaussian_mixture": lambda: models.gaussian_mixture(X + 9 * LABELS[:, None], 2).value,
    "gaussian_mixture-large": _many_components,
    "knapsack": lambda: models.knapsack(SIZES + SIZES % 7, SIZES, 100).value,
    "lasso": lambda: models.lasso(X, Y, 0.1).params.coef,
    "lasso-sparse": lambda: (
        models.lasso(scipy.sparse.csr_array(X), LABELS, 0.01, loss="logistic").value
    ),
    "lasso_path": lambda: models.lasso_path(X, Y, [0.5, 0.1]).value,
    "lstsq": lambda: models.lstsq(X, Y).params,
    "maximum_likelihood": lambda: models.maximum_likelihood(lambda m: -((Y - m) ** 2), 0.0).params,
    "milp": lambda: models.milp(-SIZES, A_ub=[SIZES % 9], b_ub=[14], upper=1, integrality=1).value,
    "qp": lambda: models.qp(X.T @ X, -X.T @ Y, A_ub=X[:4], b_ub=np.ones(4, np.float32)).params,
    "qp-sparse": lambda: (
        models.qp(scipy.sparse.eye_array(30), Y[:30], A_ub=DIFFERENCES, b_ub=np.zeros(29)).value
    ),
    "svm": lambda: models.svm(X, LABELS, kernel="rbf", gamma=0.5).value,
    "svm-linear": lambda: models.svm(X, LABELS, kernel="linear").value,
}


def on_device(run, device):
    """Returns a run's result as NumPy arrays. A chosen device turns the move to the CPU off."""
    with jax.default_device(device):
        return jax.device_get(run())
