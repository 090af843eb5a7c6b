"""Objectives and optimizers that the solvers' tests share, so that each compiles once."""

import jax.numpy as jnp
import numpy as np

import optax_ext as ox

MINIMIZERS = {
    **{name: getattr(ox, name)() for name in ("newton", "newton_cg", "bfgs", "dfp", "lbfgs")},
    "nonlinear_cg": ox.nonlinear_cg(),
    "lbfgsb": ox.lbfgsb(None, None),
}


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def positive_definite(size, condition=30.0, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return basis * np.geomspace(1, condition, size) @ basis.T


def quadratic(x, matrix, b):
    return x @ matrix @ x / 2 - b @ x


def status(solution):
    return ox.Status(int(solution.status)).name
