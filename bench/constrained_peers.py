"""SciPy's SLSQP and trust-constr, and IPOPT, each with exact compiled derivatives.

Each takes a problem of `hock_schittkowski.Problem`'s shape, and returns `run(start, *args)`.
"""

import contextlib
import io
import warnings
from typing import NamedTuple

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

MAX_STEPS = 1000


class Outcome(NamedTuple):
    params: np.ndarray
    success: bool
    steps: int


def _compiled(function):
    function = jax.jit(function)
    return lambda *args: jax.tree.map(np.array, function(*args))


def _scipy(fun, start, **options):
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        found = scipy.optimize.minimize(fun, start, jac=True, **options)
        return Outcome(found.x, bool(found.success), found.get("nit", 0))
    return Outcome(start, False, 0)  # trust-constr raises at a derivative that is not finite.


def slsqp(problem, ftol=1e-10):
    kinds = [("eq", problem.eq)] if problem.eq else []
    kinds += [("ineq", lambda *given: -problem.ineq(*given))] if problem.ineq else []
    rows = [{"type": k, "fun": _compiled(c), "jac": _compiled(jax.jacrev(c))} for k, c in kinds]
    fun = _compiled(jax.value_and_grad(problem.fun))
    return lambda start, *args: _scipy(
        fun,
        start,
        args=args,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(problem.lower, problem.upper),
        constraints=[row | {"args": args} for row in rows],
        options={"ftol": ftol, "maxiter": MAX_STEPS},
    )


def trust_constr(problem):
    def constraint(c, least):
        hessian = jax.hessian(lambda x, y: y @ c(x))
        return scipy.optimize.NonlinearConstraint(
            _compiled(c), least, 0, _compiled(jax.jacrev(c)), _compiled(hessian)
        )

    rows = [constraint(c, least) for c, least in [(problem.eq, 0), (problem.ineq, -np.inf)] if c]
    fun, hessian = _compiled(jax.value_and_grad(problem.fun)), _compiled(jax.hessian(problem.fun))
    return lambda start: _scipy(
        fun,
        start,
        hess=hessian,
        method="trust-constr",
        bounds=scipy.optimize.Bounds(problem.lower, problem.upper),
        constraints=rows,
        options={"maxiter": MAX_STEPS, "gtol": 1e-10, "xtol": 1e-12, "barrier_tol": 1e-10},
    )


class _Callback(casadi.Callback):
    """A JAX function of vectors, as one of CasADi's."""

    def __init__(self, function, *examples):
        super().__init__()
        self.function, self.examples = _compiled(function), examples
        self.outputs = jax.eval_shape(function, *examples)
        self.construct("callback", {})

    def get_n_in(self):
        return len(self.examples)

    def get_n_out(self):
        return len(self.outputs)

    def get_sparsity_in(self, place):
        return casadi.Sparsity.dense(len(self.examples[place]))

    def get_sparsity_out(self, place):
        return casadi.Sparsity.dense(*self.outputs[place].shape or (1,))

    def eval(self, inputs):
        return [casadi.DM(y) for y in self.function(*(np.array(x).ravel() for x in inputs))]


def ipopt(problem):
    fun, start = problem.fun, problem.start
    parts = [(c, least) for c, least in [(problem.eq, 0.0), (problem.ineq, -np.inf)] if c]
    parts = parts or [(lambda x: 0 * x[:1] - 1, -np.inf)]  # CasADi needs a row.
    least = np.concatenate([np.full(len(c(start)), least) for c, least in parts])

    def rows(x):
        return jnp.concatenate([c(x) for c, _ in parts])

    lagrangian = jax.hessian(lambda x, weight, duals: weight[0] * fun(x) + duals @ rows(x))
    callbacks = [
        _Callback(lambda x: (fun(x), rows(x)), start),
        _Callback(jax.value_and_grad(fun), start),
        _Callback(lambda x: (rows(x), jax.jacrev(rows)(x)), start),
        _Callback(lambda *given: (lagrangian(*given),), start, np.ones(1), np.ones(len(least))),
    ]
    x, none, weight, duals = (casadi.MX.sym("x", n) for n in (len(start), 0, 1, len(least)))
    hessian = casadi.triu(callbacks[3](x, weight, duals))
    options = {
        "grad_f": casadi.Function("grad_f", [x, none], callbacks[1](x)),
        "jac_g": casadi.Function("jac_g", [x, none], callbacks[2](x)),
        "hess_lag": casadi.Function("hess_lag", [x, none, weight, duals], [hessian]),
        "no_nlp_grad": True,
        "calc_lam_p": False,
        "print_time": False,
        "show_eval_warnings": False,
        "ipopt": {"print_level": 0, "sb": "yes", "max_iter": MAX_STEPS},
    }
    model = {"x": x} | dict(zip("fg", callbacks[0](x), strict=True))
    solver = casadi.nlpsol("solver", "ipopt", model, options)

    def run(start, callbacks=callbacks):  # CasADi does not keep them alive.
        with contextlib.redirect_stderr(io.StringIO()):
            found = solver(x0=start, lbx=problem.lower, ubx=problem.upper, lbg=least, ubg=0)
        stats = solver.stats()
        return Outcome(np.array(found["x"]).ravel(), stats["success"], stats["iter_count"])

    return run
