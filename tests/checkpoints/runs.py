"""The runs whose Orbax checkpoints are kept in `stored/`, for every later release to open.

`python -m tests.checkpoints.runs` writes the folders that are missing. One that exists is never
written again, and its runs never change: a new run needs a new folder.

A run takes the steps from `first` to `last`, after those that gave `params` and `state`.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import optax_ext as ox
from examples.queens import queens

STORED = Path(__file__).with_name("stored")
PAUSE, END = 2, 4
# Lists, since JAX would remember a NumPy array's dtype from one precision to the next.
X = [[4.0, 7.0, 5.0], [6.0, 2.0, 5.0], [1.0, 3.0, 8.0], [2.0, 9.0, 1.0]]
Y = [1.0, 5.0, 2.0, 4.0]
START = [1.5, -1.0, 0.5]
FIRST_ORDER = ["sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adamax", "nadam"]


def residuals(w, row):
    return jnp.sinh(w - row / 10) * jnp.array([1.0, 2.0, 4.0])


def loss(params, row):
    return sum(jnp.sum(residuals(w, row) ** 2) for w in jax.tree.leaves(params)) / 20


def valley(w, row):
    return jnp.array([row.sum() * (w[1] - w[0] ** 2), 1 - w[0]])


def radius(w, row):
    return {"ball": w @ w - row[0] / 10}


def streamed(optimizer, names=None):
    def run(first, last, params=None, state=None):
        if params is None:
            params = jnp.array(START) if names is None else dict.fromkeys(names, jnp.array(START))
        return ox.stream(loss, params, optimizer, jnp.array(X)[first:last], state=state)

    return run


def side_by_side(**methods):
    return streamed(optax.partition(methods, {name: name for name in methods}), methods)


def driven(driver, optimizer, start=START, args=(X[0],)):
    def run(first, last, params=None, state=None):
        params, given = jnp.array(start) if params is None else params, tuple(map(jnp.array, args))
        return driver(params=params, optimizer=optimizer, args=given, **limits(first, last, state))

    return run


def modelled(model, *problem, **settings):
    def run(first, last, params=None, state=None):
        return model(*problem, **settings, nodes_per_step=1, **limits(first, last, state))

    return run


def limits(first, last, state):
    return {"max_steps": last - first, "state": state}


def censored_e_step(mean, row):
    """Lifetimes of which the first is seen, and the others are only known to be longer."""
    return row.sum() + 2 * mean, -jnp.log(mean) - row.sum() / mean


minimize = functools.partial(ox.minimize, loss)
x = np.array(X, np.float32)
SIZES = np.array([23, 31, 29, 44, 53, 38, 63, 85, 89, 82, 71, 47], np.float32)
RUNS = {
    "first_order": {
        "all": side_by_side(
            **{name: getattr(ox, name)(0.1) for name in FIRST_ORDER},
            adam=optax.chain(optax.clip(5.0), ox.adam(optax.linear_schedule(0.2, 0.1, 3))),
        )
    },
    "online": {
        "all": side_by_side(
            simple_truncation=ox.simple_truncation(0.1, 0.5, every=3),
            truncated_gradient=ox.truncated_gradient(0.1, 0.2, every=3),
            fobos=ox.fobos(0.1, l1=0.2, l2=0.1),
            rda=ox.rda(0.1, l1=0.2, rho=0.1),
            ftrl=ox.ftrl(0.3, l1=0.4, l2=0.5),
        )
    },
    "second_order": {"lbfgs": driven(minimize, ox.lbfgs(memory_size=3))},
    "float64": {"bfgs": driven(minimize, ox.bfgs())},
    "least_squares": {
        "levenberg_marquardt": driven(ox.solve, ox.levenberg_marquardt(valley), [-1.2, 1.0])
    },
    "constrained": {
        "interior_point": driven(minimize, ox.interior_point(ineq=radius, lower=-2.0)),
        "augmented_lagrangian": streamed(ox.augmented_lagrangian(ineq=radius, inner=ox.adam(0.1))),
    },
    "alternating": {
        "em": driven(ox.solve, ox.em(censored_e_step, lambda total, row: total / 3), start=1.0)
    },
    "search": {
        "backtracking": driven(
            ox.solve, ox.backtracking(queens(6), count_all=True, nodes_per_step=20), [0] * 6, ()
        )
    },
    "searching_models": {
        "knapsack": modelled(ox.models.knapsack, SIZES + SIZES % 7 * 3, SIZES, 250),
        "milp": modelled(
            ox.models.milp,
            -x[0],
            A_ub=x[1:],
            b_ub=[21, 22, 23],
            integrality=[1, 1, 0],
            stack_size=8,
        ),
        "best_subset": modelled(ox.models.best_subset, np.c_[x, x[::-1] % 3], Y, 2),
    },
}

LEARNER = functools.partial(ox.linear_learner, ox.ftrl(0.3, l1=0.1, l2=0.5), 3)
ROWS = ox.SparseRows.from_indices([[0, 1], [0, -1], [2, 1], [1, 0]], [1, 1, 0, 1])

POINTS = np.array([[0, 1], [1, 0], [1, 2], [5, 6], [6, 4], [7, 7]], np.float32)
LABELS = np.array([0, 0, 0, 1, 1, 1], np.float32)
FITS = {
    "lstsq": lambda: ox.models.lstsq(POINTS, LABELS),
    "curve_fit": lambda: ox.models.curve_fit(lambda w, x: x @ w, jnp.zeros(2), POINTS, LABELS),
    "lasso": lambda: ox.models.lasso(POINTS, LABELS, 0.1),
    "svm": lambda: ox.models.svm(POINTS, LABELS, kernel="rbf", gamma=0.1),
    "gaussian_mixture": lambda: ox.models.gaussian_mixture(POINTS, 2),
}


def contents(folder):
    """What a folder holds: a whole result for each name, or the learner's state."""
    if folder == "learner":
        return LEARNER().learn(LEARNER().init(), ROWS[:PAUSE])[0]
    if folder == "fitted_models":
        return {name: fit() for name, fit in FITS.items()}
    return {name: run(0, PAUSE) for name, run in RUNS[folder].items()}


FOLDERS = [*RUNS, "learner", "fitted_models"]

if __name__ == "__main__":
    for folder in FOLDERS:
        if not (STORED / folder).exists():
            with jax.enable_x64(folder == "float64"), ocp.StandardCheckpointer() as checkpointer:
                # Of NumPy arrays, Orbax records no devices.
                checkpointer.save((STORED / folder).resolve(), jax.device_get(contents(folder)))
            # It holds the folder's absolute path, which Orbax never reads.
            (STORED / folder / "commit_success.txt").write_text("")
