"""`interior_point` beside IPOPT on three trajectories, at two horizons, and from a warm start.

python bench/trajectories.py [PROBLEM ...]

IPOPT has its default settings, MUMPS, and CasADi's expression graphs for its sparse derivatives.
"""

import sys
import time

import casadi
import jax
import numpy as np
import tables
from timing import print_setup, race
from trajectory_problems import PROBLEMS

import optax_ext as ox


def ipopt(problem, intervals):
    start, (lower, upper) = problem.start(intervals), problem.bounds(intervals)
    z = casadi.SX.sym("z", len(start))
    value, eq, ineq = problem.functions(casadi, z)
    eq, ineq = casadi.vertcat(*eq), casadi.vertcat(*ineq)
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    model = {"x": z, "f": value, "g": casadi.vertcat(eq, ineq)}
    solver = casadi.nlpsol("solver", "ipopt", model, options)
    least = np.append(np.zeros(eq.numel()), np.full(ineq.numel(), -np.inf))

    def run(_):
        found = solver(x0=start, lbx=lower, ubx=upper, lbg=least, ubg=0)
        assert solver.stats()["success"]
        return float(found["f"]), solver.stats()["iter_count"]

    return run


def compare(problem, intervals):
    fun, start, constraints = problem.for_jax(intervals)

    def solve(start):
        return ox.minimize(fun, start, ox.interior_point(**constraints))

    began = time.perf_counter()
    compiled = jax.jit(solve).lower(start).compile()
    compiling, memory = time.perf_counter() - began, compiled.memory_analysis()
    contenders = {"jit": compiled, "eager": solve, "IPOPT": ipopt(problem, intervals)}
    results = race({name: (lambda: start, run) for name, run in contenders.items()}, 7)
    (_, ours, found), (_, eager, _), (_, peer, (value, peer_steps)) = results.values()
    assert found.success
    assert found.state.violation <= 1e-8
    assert abs(found.value - value) <= 1e-5 * value  # IPOPT stops that far inside its bounds.
    steps = f"{found.num_steps}, {peer_steps}"
    megabytes = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    times = [1e3 * ours, 1e3 * eager, 1e3 * peer, peer / ours]
    return [len(start), steps, *times, megabytes, compiling]


def warm_starts(problem, intervals=200):
    """Returns the steps after the last of the final states has moved by each of two distances."""
    fun, start, given = problem.for_jax(intervals)
    constraints = given | {"eq": lambda z, by: [*given["eq"](z)[:-1], given["eq"](z)[-1] - by]}
    if "ineq" in given:
        constraints["ineq"] = lambda z, by: given["ineq"](z)

    def solve(by, start=start, state=None):
        optimizer = ox.interior_point(**constraints)
        found = ox.minimize(lambda z, by: fun(z), start, optimizer, args=(by,), state=state)
        assert found.success
        return found

    first, cells = solve(0.0), []
    for by in (0.01, 0.1):
        cold, warm = solve(by), solve(by, first.params, first.state)
        assert max(warm.residual, cold.residual) <= 1e-8
        # The quadrotor has a local minimum for each time at which it may touch the obstacle.
        assert abs(warm.value - cold.value) <= 1e-4 * cold.value
        cells += [int(cold.num_steps), int(warm.num_steps)]
    return cells


def main():
    jax.config.update("jax_enable_x64", True)
    print_setup("casadi")
    header = ["Problem", "Variables", "Steps: ours, IPOPT's", "Under `jit`, ms", "Outside it, ms"]
    header += ["IPOPT, ms", "Speed-up", "Memory, MB", "Compiling, s"]
    for name in sys.argv[1:] or PROBLEMS:
        rows = {f"{name}, {count:,}": compare(PROBLEMS[name], count) for count in (200, 2000)}
        tables.show("trajectories", header, rows)
    header = ["Problem", "By 0.01, cold", "Warm", "By 0.1, cold", "Warm"]
    tables.show("warm-starts", header, {name: warm_starts(each) for name, each in PROBLEMS.items()})


if __name__ == "__main__":
    main()
