"""1,024 long-only portfolios of 10 assets: the best return under a limit on the variance.

python bench/portfolios.py

Ours run under `ox.sweep`. SLSQP runs in a loop, with derivatives compiled by JAX or written in
NumPy. The error is the largest shortfall from the best return that any found within the limit.
"""

import functools

import constrained_peers as peers
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import tables
from hock_schittkowski import Problem
from timing import print_setup, race

import optax_ext as ox

COUNT, ASSETS = 1024, 10
FTOL = 1e-9


def markets():
    rng = np.random.default_rng(0)
    loadings = rng.normal(0.05, 0.1, (COUNT, ASSETS, 3))
    own = rng.uniform(0.1, 0.3, (COUNT, ASSETS, 1)) ** 2 * np.eye(ASSETS)
    covariances = loadings @ loadings.mT + own
    limits = covariances.mean(axis=(1, 2)) * rng.uniform(1, 2, COUNT)
    return rng.normal(0.08, 0.04, (COUNT, ASSETS)), covariances, limits


PROBLEM = Problem(
    fun=lambda w, returns, covariance, limit: -returns @ w,
    start=np.full(ASSETS, 1 / ASSETS),
    eq=lambda w, *market: jnp.sum(w, keepdims=True) - 1,
    ineq=lambda w, returns, covariance, limit: (w @ covariance @ w - limit)[None],
    lower=0.0,
    upper=np.inf,
)


def batched(method, under_vmap=False):
    optimizer = method(eq=PROBLEM.eq, ineq=PROBLEM.ineq, lower=0.0)

    def one(market):
        found = ox.minimize(PROBLEM.fun, PROBLEM.start, optimizer, args=market)
        return found.params, found.success, found.num_steps

    return jax.jit(jax.vmap(one)) if under_vmap else functools.partial(ox.sweep, one)


def looped(run):
    def all_of(data):
        outcomes = [run(PROBLEM.start, *market) for market in zip(*data, strict=True)]
        return tuple(map(np.array, zip(*outcomes, strict=True)))

    return all_of


def slsqp_in_numpy(start, returns, covariance, limit):
    rows = [
        {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        {
            "type": "ineq",
            "fun": lambda w: limit - w @ covariance @ w,
            "jac": lambda w: -2 * covariance @ w,
        },
    ]
    found = scipy.optimize.minimize(
        lambda w: (-returns @ w, -returns),
        start,
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(0, np.inf),
        constraints=rows,
        options={"ftol": FTOL},
    )
    return found.x, found.success, found.nit


def main():
    jax.config.update("jax_enable_x64", True)
    print_setup("scipy")
    data = returns, covariances, limits = markets()
    contenders = {
        "SLSQP, compiled derivatives": looped(peers.slsqp(PROBLEM, FTOL)),
        "SLSQP, NumPy derivatives": looped(slsqp_in_numpy),
        "`interior_point`": batched(ox.interior_point),
        "`interior_point`, under `vmap`": batched(ox.interior_point, under_vmap=True),
        "`augmented_lagrangian`": batched(ox.augmented_lagrangian),
    }
    results = race({name: (lambda: data, run) for name, run in contenders.items()}, rounds=3)
    gains, violations = {}, {}
    for name, (_, _, (w, *_)) in results.items():
        risks = np.einsum("bi,bij,bj->b", w, covariances, w) - limits
        violations[name] = np.max([risks, np.abs(w.sum(1) - 1), -w.min(1)], axis=0)
        gains[name] = np.sum(returns * w, axis=1)
    best = np.max([np.where(violations[name] < 1e-9, gains[name], -1) for name in gains], axis=0)
    rows = {}
    for name, (first, seconds, (_, success, _)) in results.items():
        errors = np.max(best - gains[name]), violations[name].max()
        rows[name] = [seconds, first, int(success.sum()), *(f"{own:.0e}" for own in errors)]
    header = ["Solver", "s", "First call, s", "Successes", "Error", "Violation"]
    tables.show("portfolios", header, rows)
    for kind in ("compiled", "NumPy"):
        ratio = rows[f"SLSQP, {kind} derivatives"][0] / rows["`interior_point`"][0]
        tables.speed_up(f"1,024 portfolios, {kind} derivatives", "SLSQP", ratio)


if __name__ == "__main__":
    main()
