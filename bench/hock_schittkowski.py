"""100 of Hock and Schittkowski's constrained problems (1981), from sif2jax.

`hock_schittkowski_best.csv` has sif2jax's optimal values, except for HS5 and 34, which are
analytic, and HS88, 89, 105, 106 and 112, where it is the lowest feasible value a solver found.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutest
import jax
import jax.numpy as jnp
import numpy as np

BEST = cutest.best_values("hock_schittkowski_best.csv")
_GROUPS = ["_constrained_minimisation", "_bounded_minimisation", "_quadratic_problems"]
# sif2jax writes inequalities as c ≥ 0, but has these rows the other way round.
_REVERSED = {f"HS{number}": slice(None) for number in (64, 101, 102, 103)}
_REVERSED |= {"HS93": [1], "HS104": slice(4), "HS108": [*range(9), 12]}
_MISSING_LIMITS = {"HS83": [92.0, 20.0, 5.0]}  # On c, from above.


class Problem(NamedTuple):
    fun: Callable
    start: np.ndarray
    eq: Callable | None
    ineq: Callable | None
    lower: np.ndarray
    upper: np.ndarray

    @property
    def constraints(self):
        return {name: getattr(self, name) for name in ("eq", "ineq", "lower", "upper")}

    def violation(self, x):
        parts = [self.lower - x, x - self.upper]
        parts += [np.abs(self.eq(x))] if self.eq else []
        parts += [self.ineq(x)] if self.ineq else []
        return float(np.max(np.concatenate(parts), initial=0))


def _hs25(original, start):
    shares = np.arange(1, 100) / 100
    places = 25 + (-50 * np.log(shares)) ** (2 / 3)
    return lambda x: jnp.sum((jnp.exp(-((places - x[1]) ** x[2]) / x[0]) - shares) ** 2)


def _hs105(original, start):
    sample = max(jax.make_jaxpr(original)(start).consts, key=np.size)

    def fun(x):
        weights = jnp.append(x[:2], 1 - x[:2].sum())
        return -jnp.log(jax.scipy.stats.norm.pdf(sample[:, None], x[2:5], x[5:]) @ weights).sum()

    return fun


# sif2jax unrolls these two sums, so that a gradient alone takes up to a minute to compile.
_VECTORISED = {"HS25": _hs25, "HS105": _hs105}


def load(name):
    source = next(found for group in _GROUPS if (found := cutest.find(name, group)))
    start = np.asarray(source.y0, float)

    def eq(x):
        return jnp.ravel(jnp.asarray(source.constraint(x)[0]))

    def ineq(x):
        rows = jnp.ravel(jnp.asarray(source.constraint(x)[1]))
        signs = -np.ones(len(rows))
        signs[_REVERSED.get(name, [])] = 1
        if name in _MISSING_LIMITS:
            return jnp.concatenate([-rows, rows - np.array(_MISSING_LIMITS[name])])
        return signs * rows

    kinds = source.constraint(source.y0) if hasattr(source, "constraint") else (None, None)
    functions = (None if kind is None else own for own, kind in zip((eq, ineq), kinds, strict=True))
    box = getattr(source, "bounds", None) or (-np.inf, np.inf)
    bounds = (np.full(len(start), np.asarray(bound, float)) for bound in box)
    problem = Problem(lambda x: source.objective(x, source.args), start, *functions, *bounds)
    if name not in _VECTORISED:
        return problem
    fun, x = _VECTORISED[name](problem.fun, start), jnp.asarray(0.9 * start)
    np.testing.assert_allclose(fun(x), problem.fun(x), rtol=1e-5)
    return problem._replace(fun=fun)
