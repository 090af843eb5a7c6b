"""The first solve of each method in a new process, and the size of its program.

python bench/first_call.py [--rounds N]

The problem is Rosenbrock's with 10 variables, in JAX's default mode and outside `jit`. Three fits
have long programs: Python loops over 40 and 200 points, and an ODE solver.
"""

import argparse
import functools
import json
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import tables
from jax.experimental.ode import odeint
from timing import print_setup

import optax_ext as ox
from optax_ext import *  # noqa: F403  (So that no import is timed.)

PEER = "Optimistix's BFGS"


def residuals(x):
    return jnp.concatenate([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def rosenbrock(x, args=None):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def ball(x):
    return x @ x - 5


def decay(count):
    times = np.linspace(0, 3, count)
    return times, np.exp(-times) + np.random.default_rng(0).normal(0.5, 0.05, count)


def looped(count, x, args=None):
    points = zip(*decay(count), strict=True)
    return sum((x[0] * jnp.exp(-x[1] * t) + x[2] - y) ** 2 for t, y in points)


def integrated(x, args=None):
    times, values = decay(40)
    path = odeint(lambda y, t: x[1] * (x[2] - y), x[0], times, rtol=1e-6, atol=1e-6)
    return jnp.sum((path - values) ** 2)


FITS = {
    "a loop over 40 points": functools.partial(looped, 40),
    "a loop over 200 points": functools.partial(looped, 200),
    "an ODE": integrated,
}


def minimizing(name, fun=rosenbrock, **options):
    return lambda x: ox.minimize(fun, x, getattr(ox, name)(**options))


def peer(fun):
    return lambda x: optimistix.minimise(fun, optimistix.BFGS(1e-6, 1e-6), x, max_steps=1000)


SOLVES = {
    PEER: peer(rosenbrock),
    **{
        f"`{name}`": minimizing(name)
        for name in ("bfgs", "dfp", "lbfgs", "nonlinear_cg", "newton", "newton_cg")
    },
    "`lbfgsb`": minimizing("lbfgsb", lower=-2.0, upper=0.9),
    "`proximal_gradient`": minimizing("proximal_gradient", l1=0.1),
    "`levenberg_marquardt`": lambda x: ox.solve(ox.levenberg_marquardt(residuals), x),
    **{
        f"`{name}`": minimizing(name, ineq=ball)
        for name in ("interior_point", "augmented_lagrangian")
    },
}
for fit, fun in FITS.items():
    SOLVES[f"{PEER}, {fit}"] = peer(fun)
    SOLVES[f"`bfgs`, {fit}"] = minimizing("bfgs", fun)
    if "loop" in fit:
        SOLVES[f"`interior_point`, {fit}"] = minimizing("interior_point", fun, ineq=ball)


def measure(name):
    """`(seconds, lines of StableHLO under jit)`."""
    start = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, 10), jnp.float32)
    start, is_peer = jnp.ones(3) if ", " in name else start, name.startswith(PEER)
    jax.jit(jnp.negative)(start).block_until_ready()  # The compiler's own start is not timed.
    began = time.perf_counter()
    solution = jax.block_until_ready(SOLVES[name](start))
    seconds = time.perf_counter() - began
    assert is_peer or solution.success, name
    whole = jax.jit(lambda x: getattr(SOLVES[name](x), "value" if is_peer else "params"))
    return seconds, whole.lower(start).as_text().count("\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.only)))
        return
    print_setup("optimistix")
    results = {name: [] for name in SOLVES}
    for _ in range(arguments.rounds):
        for name, found in results.items():
            found.append(
                json.loads(subprocess.check_output([sys.executable, __file__, "--only", name]))
            )
    best = {name: min(found) for name, found in results.items()}
    rows = {
        name: [seconds, seconds / best[PEER + "".join(name.partition(", ")[1:])][0], lines]
        for name, (seconds, lines) in best.items()
    }
    tables.show("first-call", ["Method", "Seconds", "Times the peer's", "Lines of StableHLO"], rows)
    for name in ("`bfgs`", "`interior_point`"):
        tables.speed_up(f"the first {name} solve", "Optimistix", 1 / rows[name][1])


if __name__ == "__main__":
    main()
