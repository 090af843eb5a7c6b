"""The sparse learner beside Vowpal Wabbit, Numba and River, on synthetic rows held in memory.

python bench/sparse_learner.py [--rows N] [--rounds N]
"""

import argparse
import tempfile
from pathlib import Path

import ftrl_peers as peers
import jax
import numpy as np
import scipy.sparse
import synthetic
from timing import print_setup, race

import optax_ext as ox

FTRL = ox.ftrl(peers.ALPHA, beta=peers.BETA, l1=peers.L1, l2=peers.L2)
OTHERS = {
    "simple_truncation": ox.simple_truncation(0.01, 0.002, every=10),
    "truncated_gradient": ox.truncated_gradient(0.01, 1e-6),
    "fobos": ox.fobos(0.01, l1=1e-6, l2=1e-6),
    "rda": ox.rda(1.0, l1=1e-6),
}
RIVER_ROWS = 20_000


def ours(optimizer, x, y, **options):
    """The time includes checking the rows and handing them to JAX."""
    learner = ox.linear_learner(optimizer, x.shape[1], intercept=False, **options)
    rows = ox.SparseRows.from_scipy(x, y)

    def run(state):
        _, margins = jax.block_until_ready(learner.learn(state, rows, donate=True))
        return lambda: peers.log_loss(margins, y)

    return learner.init, run


def clicks(num_rows, bits):
    indices, y = synthetic.Clicks(2**bits).draw(num_rows)
    offsets = np.arange(num_rows + 1, dtype=np.int32) * indices.shape[1]
    values = np.ones(indices.size, np.float32)
    return scipy.sparse.csr_array((values, indices.ravel(), offsets), (num_rows, 2**bits)), y


def compare(title, x, y, rounds, more):
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "ftrl": ours(FTRL, x, y),
            "Vowpal Wabbit": peers.vowpal_wabbit(x, y, Path(folder)),
            "Numba": peers.numba_loop(x, y),
            "River": peers.river(x[:RIVER_ROWS], y[:RIVER_ROWS]),
        }
        results = race(contenders | more, rounds)
    losses = {name: loss() for name, (_, _, loss) in results.items()}
    for peer in ("Vowpal Wabbit", "Numba"):
        np.testing.assert_allclose(losses["ftrl"], losses[peer], atol=1e-4, err_msg=peer)
    print(f"{title}: {len(y):,} synthetic rows of {x.nnz / len(y):.0f} features")
    print(f"{'':24}{'M rows/s':>9}{'loss':>10}{'first call adds':>17}")
    speeds = {}
    for name, (first, best, _) in results.items():
        speeds[name] = min(len(y), RIVER_ROWS if name == "River" else len(y)) / best
        print(
            f"{name:24}{speeds[name] / 1e6:9.3f}{losses[name]:10.5f}{max(first - best, 0):15.1f} s"
        )
    for peer in ("Vowpal Wabbit", "Numba", "River"):
        print(f"ftrl is {speeds['ftrl'] / speeds[peer]:.2f} times as fast as {peer}")
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print_setup("vowpalwabbit", "numba", "river")
    x, y = clicks(arguments.rows, peers.BITS)
    more = {name: ours(optimizer, x, y) for name, optimizer in OTHERS.items()}
    more["ftrl, batches of 16"] = ours(FTRL, x, y, batch_size=16)
    for bits in (16, 24):
        more[f"ftrl, 2^{bits} weights"] = ours(FTRL, *clicks(arguments.rows, bits))
    speeds = compare("Clicks", x, y, arguments.rounds, more)
    slowdown = speeds["ftrl, 2^16 weights"] / speeds["ftrl, 2^24 weights"]
    print(f"2^24 weights are {slowdown:.2f} times slower than 2^16\n")
    compare("Text", *synthetic.documents(arguments.rows // 4, 2**peers.BITS), arguments.rounds, {})


if __name__ == "__main__":
    main()
