"""Search beside its peers: many small MILPs, counting queens, Sudoku and knapsacks.

Usage: python bench/search_speed.py [milps] [queens] [sudoku] [knapsacks]
"""

import csv
import functools
import os
import runpy
import sys
from pathlib import Path

import jax
import numba
import numpy as np
import tables
from scipy.optimize import Bounds, LinearConstraint, milp
from timing import print_setup, race

import optax_ext as ox

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("OPTAX_EXT_DATA", ROOT.parent / "shared/data"))


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))[name]


def report(work, times, peer):
    first, ours, _ = times["optax-ext"]
    header = ["Work", "Ours, s", "First call, s", "Peer", "Peer, s"]
    tables.show("search", header, {work: [ours, first, peer, times[peer][1]]})
    tables.speed_up(work, peer, times[peer][1] / ours)


def highs(c, a, b, upper, integer):
    options = {"mip_rel_gap": 0}
    box, rows = Bounds(0, upper), LinearConstraint(a, ub=b)
    return milp(c, constraints=rows, bounds=box, integrality=integer, options=options).fun


def milps():
    rng = np.random.default_rng(0)
    a = rng.uniform(1, 10, (1024, 5, 10))
    problems = -rng.uniform(1, 10, (1024, 10)), a, a.sum(2) * rng.uniform(0.5, 1.5, (1024, 5))
    for kind, integer in {
        "all integers": np.ones(10, bool),
        "half integers": np.arange(10) < 5,
    }.items():

        def ours(c, a, b, integer=integer):
            found = ox.models.milp(c, A_ub=a, b_ub=b, upper=5, integrality=integer)
            return found.params, found.value, found.success

        batched = jax.jit(jax.vmap(ours))
        contenders = {
            "optax-ext": (lambda: problems, lambda given, run=batched: run(*given)),
            "HiGHS": (
                lambda: problems,
                lambda given, mask=integer: [
                    highs(*own, 5, mask) for own in zip(*given, strict=True)
                ],
            ),
        }
        times = race(contenders, rounds=2)
        _, values, success = times["optax-ext"][2]
        assert success.all()
        np.testing.assert_allclose(values, times["HiGHS"][2], rtol=1e-6)
        report(f"1,024 MILPs, {kind}", times, "HiGHS")


def count_by_recursion(full, above=0, left=0, right=0):
    if above == full:
        return 1
    count, free = 0, full & ~(above | left | right)
    while free:
        bit = free & -free
        free ^= bit
        count += count_by_recursion(full, above | bit, (left | bit) << 1, (right | bit) >> 1)
    return count


@numba.njit
def count_compiled(full, above, left, right):
    if above == full:
        return 1
    count, free = 0, full & ~(above | left | right)
    while free:
        bit = free & -free
        free ^= bit
        count += count_compiled(full, above | bit, (left | bit) << 1, (right | bit) >> 1)
    return count


def queens(n=12):
    method, start = ox.backtracking(example("queens")(n), count_all=True), np.zeros(n, int)
    contenders = {
        "optax-ext": lambda _: ox.solve(method, start).state.count,
        "Python": lambda _: count_by_recursion(2**n - 1),
        "Numba": lambda _: count_compiled(2**n - 1, 0, 0, 0),
    }
    times = race({name: (lambda: None, run) for name, run in contenders.items()}, rounds=10)
    assert {int(count) for *_, count in times.values()} == {14_200}
    report(f"{n} queens, interpreted peer", times, "Python")
    report(f"{n} queens, compiled peer", times, "Numba")


def sudoku():
    lines = (DATA / "sudoku/top95.txt").read_text().replace(".", "0").split()
    puzzles = np.array([list(map(int, line)) for line in lines]).reshape(-1, 9, 9)
    method = ox.backtracking(example("sudoku"), num_solutions=2)
    batched = jax.jit(jax.vmap(lambda grid: ox.solve(method, grid, args=(grid,))))
    first, best, found = race({"ours": (lambda: puzzles, batched)}, rounds=3)["ours"]
    assert (found.success & (found.state.count == 1)).all()
    print(
        f"{len(puzzles)} Sudokus, each proved unique: {best:.3f} s, "
        f"{found.state.num_nodes.sum():,} nodes, first call {first:.1f} s"
    )


def knapsacks():
    print("Knapsacks: nodes, then milliseconds for ours and for HiGHS")
    with (DATA / "knapsack/optima.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        size, capacity, *rest = map(float, (DATA / "knapsack" / row["name"]).read_text().split())
        values, weights = np.reshape(rest[: 2 * int(size)], (-1, 2)).T
        contenders = {
            "ours": functools.partial(ox.models.knapsack, values, weights, capacity),
            "HiGHS": functools.partial(highs, -values, weights, capacity, 1, True),
        }
        times = race(
            {name: (lambda run=run: run, lambda run: run()) for name, run in contenders.items()}, 2
        )
        (_, ours, found), (_, peer, value) = times.values()
        assert found.success
        np.testing.assert_allclose([found.value, -value], float(row["optimum"]), rtol=1e-6)
        print(f"  {row['name']:22} {found.aux.num_nodes:9,} {1e3 * ours:8.1f} {1e3 * peer:8.1f}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_setup("scipy", "numba")
    parts = {part.__name__: part for part in (milps, queens, sudoku, knapsacks)}
    for name in sys.argv[1:] or parts:
        parts[name]()
