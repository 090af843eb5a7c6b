"""Float32 beside float64, after 50 million synthetic clicks.

python bench/long_stream.py [--rows N] [METHOD ...]
"""

import argparse

import jax
import numpy as np
import synthetic
import tables
from timing import print_setup

import optax_ext as ox

METHODS = {
    "ftrl": ox.ftrl(0.1, l1=1.0, l2=1.0),
    "rda": ox.rda(1.0, l1=1e-6),
    "fobos": ox.fobos(0.005, l1=1e-6, l2=1e-6),
    "truncated_gradient": ox.truncated_gradient(0.005, 1e-6),
    "simple_truncation": ox.simple_truncation(0.005, 1e-4, every=10),
    "adagrad": ox.adagrad(0.1),
    "sgd": ox.sgd(0.005),
}
CHUNK = 250_000
NUM_FEATURES = 2**16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--rows", type=int, default=50_000_000)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_setup()
    learners = {
        (name, dtype): ox.linear_learner(METHODS[name], NUM_FEATURES, dtype=dtype)
        for name in arguments.methods
        for dtype in ("float32", "float64")
    }
    states = {key: learner.init() for key, learner in learners.items()}
    clicks = synthetic.Clicks(NUM_FEATURES)
    for start in range(0, arguments.rows, CHUNK):
        rows = ox.SparseRows.from_indices(*clicks.draw(min(CHUNK, arguments.rows - start)))
        for key, learner in learners.items():
            states[key], _ = learner.learn(states[key], rows, donate=True)
    common = clicks.slots[np.bincount(clicks.categories.ravel()) >= len(clicks.categories) / 100]
    print(f"Largest difference from float64 after {arguments.rows:,} synthetic rows.")
    print(f"Common weights are the {len(common)} whose feature is in 1% of the rows or more.")
    rows = {}
    for name in arguments.methods:
        single, double = (learners[key].params(states[key]) for key in learners if key[0] == name)
        coef, intercept = (np.abs(np.subtract(*pair)) for pair in zip(single, double, strict=True))
        rows[f"`{name}`"] = [f"{own:.1e}" for own in (intercept, coef[common].max(), coef.max())]
    tables.show("precision", ["Method", "Intercept", "Common weights", "All weights"], rows)


if __name__ == "__main__":
    main()
