"""Reruns the comparisons, and rewrites the tables and the plots of docs/performance.md.

python bench/all.py                          everything, which takes some hours on two cores
python bench/all.py SCRIPT [ARGUMENT ...]    one script, as in: solving_power bfgs BFGS
python bench/all.py plots                    only the plots, from the tables as they stand
"""

import os
import subprocess
import sys
from pathlib import Path

import plots
import tables

RUNS = [
    "sparse_learner",
    "embeddings",
    "jax_versions",
    "raw_tables",
    "estimators",
    "file_training",
    "file_memory",
    "free_text",
    "serving",
    "first_call",
    "solver_speed",
    "bootstrap",
    "long_solves",
    "portfolios",
    "large_constrained",
    "trajectories",
    "qp",
    "sklearn_models",
    "svm",
    "proximal",
    "sparse_lasso",
    "search_speed",
    "miplib",
    "devices",
    "first_order",
    "long_stream",
    "certified_fits",
    "certified_fits --float32",
    "bounded_fits",
    "peak_fits",
    "large_fits",
    "likelihoods",
    "solving_power",
    "solving_power --float64",
    "raw_regressions",
    "constrained_power",
    "constrained_power --float64",
]


def main():
    runs, given = [run.split() for run in RUNS], sys.argv[1:]
    scripts = dict.fromkeys(run[0] for run in runs)
    if given and given[0] not in (*scripts, "plots"):
        sys.exit(f"{__doc__}\nThe scripts: {', '.join(scripts)}.")
    failed = []
    for script, *arguments in [] if given == ["plots"] else [given] if given else runs:
        print("==", script, *arguments, flush=True)
        command = [sys.executable, Path(__file__).with_name(f"{script}.py"), *arguments]
        if subprocess.run(command, env=os.environ | {tables.WRITING: "1"}).returncode:
            failed.append(script)
    plots.draw()
    if failed:
        sys.exit(f"These failed, so their tables may be out of date: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
