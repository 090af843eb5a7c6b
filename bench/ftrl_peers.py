"""FTRL in other tools, for `timing.race`. A run returns a function that gives its mean log loss."""

import math

import numba
import numpy as np
import vowpalwabbit
from river import linear_model, optim

ALPHA, BETA, L1, L2 = 0.1, 1.0, 1.0, 1.0
BITS = 20


def log_loss(margins, y):
    return float(np.logaddexp(0, (1 - 2 * y) * np.asarray(margins, float)).mean())


def vowpal_wabbit(x, y, folder):
    """Reads its binary cache, with its parser on a second core. A numeric name is not hashed."""
    with (folder / "rows.vw").open("w") as file:
        for label, start, stop in zip(y, x.indptr, x.indptr[1:], strict=False):
            pairs = zip(x.indices[start:stop].tolist(), x.data[start:stop].tolist(), strict=True)
            words = (str(index) if value == 1 else f"{index}:{value:.8g}" for index, value in pairs)
            print(1 if label else -1, "|", *words, file=file)
    arguments = [
        *["-d", str(folder / "rows.vw"), "--cache_file", str(folder / "rows.cache")],
        *f"--ftrl --ftrl_alpha {ALPHA} --ftrl_beta {BETA} --l1 {L1} --l2 {L2} -b {BITS}".split(),
        *["--noconstant", "--loss_function", "logistic", "--quiet"],
    ]

    def run(_):
        workspace = vowpalwabbit.Workspace(arg_list=arguments)  # The first run writes the cache.
        loss = workspace.get_sum_loss() / len(y)
        workspace.finish()
        return lambda: loss

    return lambda: None, run


@numba.njit(error_model="numpy")
def _numba_loop(table, indptr, indices, values, y, longest):
    single = np.float32
    alpha, beta, l1, l2, one = single(ALPHA), single(BETA), single(L1), single(L2), single(1)
    margins, weights = np.empty(len(y), single), np.empty(longest, single)
    for row in range(len(y)):
        start, margin = indptr[row], single(0)
        for k in range(indptr[row + 1] - start):
            z, n = table[indices[start + k], 0], table[indices[start + k], 1]
            if abs(z) <= l1:
                weights[k] = 0
            else:
                weights[k] = (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / alpha + l2)
            margin += weights[k] * values[start + k]
        margins[row] = margin
        slope = one / (one + np.exp(-margin)) - y[row]
        for k in range(indptr[row + 1] - start):
            index, g = indices[start + k], slope * values[start + k]
            n = table[index, 1]
            table[index, 0] += g - (np.sqrt(n + g * g) - np.sqrt(n)) / alpha * weights[k]
            table[index, 1] = n + g * g
    return margins


def numba_loop(x, y):
    """The paper's loop in float32: two slots a feature, no compensated sums and no checks."""

    def run(table):
        margins = _numba_loop(table, x.indptr, x.indices, x.data, y, np.diff(x.indptr).max())
        return lambda: log_loss(margins, y)

    return lambda: np.full((x.shape[1], 2), 0, np.float32), run


def river(x, y):
    """Its FTRL never returns a weight to zero, so its loss differs."""
    bounds = zip(x.indptr, x.indptr[1:], strict=False)
    rows = [
        dict(zip(x.indices[a:b].tolist(), x.data[a:b].tolist(), strict=True)) for a, b in bounds
    ]

    def prepare():
        optimizer = optim.FTRLProximal(ALPHA, BETA, L1, L2)
        return linear_model.LogisticRegression(optimizer, intercept_lr=0)

    def run(model):
        total = 0
        for row, label in zip(rows, (y > 0).tolist(), strict=True):
            total -= math.log(model.predict_proba_one(row)[label])
            model.learn_one(row, label)
        return lambda: total / len(y)

    return prepare, run
