"""`models.milp` beside HiGHS, on twelve MIPLIB 3 problems and four Netlib LPs.

Usage: python bench/miplib.py [--seconds 60] [--float32] [NAME...]
"""

import argparse
import csv
import os
import time
from pathlib import Path

import highspy
import jax
import numpy as np
import scipy.sparse
import tables
from timing import print_setup

import optax_ext as ox

FOLDER = Path(os.environ.get("OPTAX_EXT_DATA", Path(__file__).parents[2] / "shared/data")) / "mps"
SEEDS = range(3)


def highs_on(name):
    highs = highspy.Highs()
    for option, setting in {"output_flag": False, "threads": 1, "mip_rel_gap": 0.0}.items():
        highs.setOptionValue(option, setting)
    highs.readModel(str(FOLDER / f"{name}.mps"))
    return highs


def arguments(lp):
    entries = lp.a_matrix_.value_, lp.a_matrix_.index_, lp.a_matrix_.start_
    matrix = scipy.sparse.csc_array(entries, (lp.num_row_, lp.num_col_)).toarray()
    low, high = np.array(lp.row_lower_), np.array(lp.row_upper_)
    equal = low == high
    above, below = ~equal & np.isfinite(high), ~equal & np.isfinite(low)
    return {
        "c": np.array(lp.col_cost_),
        "A_ub": np.vstack([matrix[above], -matrix[below]]),
        "b_ub": np.concatenate([high[above], -low[below]]),
        "A_eq": matrix[equal],
        "b_eq": high[equal],
        "lower": np.array(lp.col_lower_),
        "upper": np.array(lp.col_upper_),
        "integrality": np.array([int(kind) > 0 for kind in lp.integrality_] or False),
    }


def shuffled(problem, seed):
    """The same problem with its rows and columns in another order, which changes the search."""
    random, found = np.random.default_rng(seed), dict(problem)
    columns = random.permutation(len(problem["c"]))
    for name in ("c", "lower", "upper", "integrality"):
        found[name] = problem[name][columns] if problem[name].ndim else problem[name]
    for matrix, sides in (("A_ub", "b_ub"), ("A_eq", "b_eq")):
        rows = random.permutation(len(problem[sides]))
        found[matrix], found[sides] = problem[matrix][rows][:, columns], problem[sides][rows]
    return found


def violation(problem, x):
    excesses = (
        problem["A_ub"] @ x - problem["b_ub"],
        np.abs(problem["A_eq"] @ x - problem["b_eq"]),
        problem["lower"] - x,
        x - problem["upper"],
        np.abs(x - x.round()) * problem["integrality"],
    )
    return np.concatenate(excesses).max()


def timed(problem, seconds):
    """Compiles, and then searches in slices until it ends or the time is up."""
    start = time.perf_counter()
    # With other costs, so that the timed search starts at its own root.
    other = problem | {"c": 2 * problem["c"]}
    shapes = jax.eval_shape(lambda: ox.models.milp(**other).state)
    state = jax.tree.map(lambda like: jax.numpy.zeros(like.shape, like.dtype), shapes)
    state = ox.models.milp(**other, max_steps=1, nodes_per_step=1, state=state).state
    compiling, start = time.perf_counter() - start, time.perf_counter()
    while True:
        found = jax.block_until_ready(ox.models.milp(**problem, max_steps=50, state=state))
        state, spent = found.state, time.perf_counter() - start
        if found.status != ox.Status.MAX_STEPS or spent + compiling > seconds:
            return found, spent, compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=60, help="for each, with compilation")
    parser.add_argument("--float32", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    print_setup("highspy")
    with (FOLDER / "optima.csv").open() as file:
        optima = {row["name"]: float(row["optimum"]) for row in csv.DictReader(file)}
    for name in options.names or optima:
        highs, optimum = highs_on(name), optima[name]
        problem = arguments(highs.getLp())
        found, spent, compiling = timed(problem, options.seconds)
        start = time.perf_counter()
        highs.run()
        peer = time.perf_counter() - start
        others = [timed(shuffled(problem, seed), options.seconds - compiling)[0] for seed in SEEDS]
        close = (1e-4 if options.float32 else 1e-7) * max(1, abs(optimum))
        assert abs(highs.getInfo().objective_function_value - optimum) <= close
        for run in (found, *others):
            assert run.aux.bound <= optimum + close
            assert optimum - close <= run.value <= (optimum + close if run.success else np.inf)
        status = ox.Status(int(found.status)).name
        excess = violation(problem, np.asarray(found.params, float))
        print(f"{name}: {status}, {found.value:.9g} ≥ {found.aux.bound:.9g},", end=" ")
        print(f"violation {excess:.0e}. Compiling took {compiling:.1f} s.\n")
        cells = [int(found.aux.num_nodes), spent if found.success else "not proved", peer]
        cells.append(sum(bool(run.success) for run in others))
        if not options.float32:
            header = [
                "Problem",
                "Nodes",
                "Ours, s",
                "HiGHS, s",
                f"Shuffles proved, of {len(SEEDS)}",
            ]
            tables.show("miplib", header, {name: cells})


if __name__ == "__main__":
    main()
