"""The sparse learner beside Vowpal Wabbit, Numba and River, on synthetic rows held in memory.

python bench/sparse_learner.py [--rows N] [--rounds N]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import ftrl_peers as peers
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import synthetic
import tables
from jax import lax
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
FLOOR = "the gather and scatter alone"


def ours(optimizer, x, y, **options):
    """The time includes checking the rows and handing them to JAX."""
    learner = ox.linear_learner(optimizer, x.shape[1], intercept=False, **options)
    rows = ox.SparseRows.from_scipy(x, y)

    def run(state):
        _, margins = jax.block_until_ready(learner.learn(state, rows, donate=True))
        return lambda: peers.log_loss(margins, y)

    return learner.init, run


def gather_and_scatter(x):
    """The least that a learner with four slots must do: load and store those of each row."""
    width, height = x.indptr[1], 512  # Blocks that are small enough for XLA's single kernel.
    count = x.shape[0] // height * height
    blocks = jax.device_put(x.indices[: count * width].reshape(-1, height, width).astype(np.uint32))

    def row(table, indices):
        return table.at[indices].set(table[indices] + 1, unique_indices=True), None

    @functools.partial(jax.jit, donate_argnums=0)
    def touched(table, blocks):
        return lax.scan(lambda table, block: lax.scan(row, table, block), table, blocks)[0]

    def run(table):
        table = jax.block_until_ready(touched(table, blocks))
        return lambda: np.testing.assert_equal(
            np.asarray(table)[:, 0].sum(dtype=float), blocks.size
        )

    return lambda: jnp.zeros((x.shape[1], 4)), run


def clicks(num_rows, bits):
    indices, y = synthetic.Clicks(2**bits).draw(num_rows)
    offsets = np.arange(num_rows + 1, dtype=np.int32) * indices.shape[1]
    values = np.ones(indices.size, np.float32)
    return scipy.sparse.csr_array((values, indices.ravel(), offsets), (num_rows, 2**bits)), y


def compare(title, x, y, rounds, more):
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "`ftrl`": ours(FTRL, x, y),
            "Vowpal Wabbit": peers.vowpal_wabbit(x, y, Path(folder)),
            "Numba": peers.numba_loop(x, y),
            "River": peers.river(x[:RIVER_ROWS], y[:RIVER_ROWS]),
        }
        results = race(contenders | more, rounds)
    losses = {name: loss() for name, (_, _, loss) in results.items()}
    for peer in ("Vowpal Wabbit", "Numba"):
        np.testing.assert_allclose(losses["`ftrl`"], losses[peer], atol=1e-4, err_msg=peer)
    speeds = {name: len(y) / best / 1e6 for name, (_, best, _) in results.items()}
    speeds["River"] *= min(RIVER_ROWS / len(y), 1)
    first, best, _ = results["`ftrl`"]
    print(f"{title}: {len(y):,} synthetic rows of {x.nnz / len(y):.0f} features.", end=" ")
    print(f"The loss is {losses['`ftrl`']:.5f}, and a first call adds {first - best:.1f} s.\n")
    for peer, work in [("Vowpal Wabbit", f"in memory, {title}"), ("Numba", f"as a loop, {title}")]:
        limit = speeds[FLOOR] / speeds[peer] if FLOOR in speeds else None
        tables.speed_up(f"FTRL {work}", peer, speeds["`ftrl`"] / speeds[peer], limit)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print_setup("vowpalwabbit", "numba", "river")
    x, y = clicks(arguments.rows, peers.BITS)
    more = {FLOOR: gather_and_scatter(x)}
    more |= {f"`{name}`": ours(optimizer, x, y) for name, optimizer in OTHERS.items()}
    more["`ftrl`, batches of 16"] = ours(FTRL, x, y, batch_size=16)
    for bits, power in [(16, "2¹⁶"), (24, "2²⁴")]:
        more[f"`ftrl`, {power} weights"] = ours(FTRL, *clicks(arguments.rows, bits))
    speeds = compare("clicks", x, y, arguments.rounds, more)
    documents = synthetic.documents(arguments.rows // 4, 2**peers.BITS)
    of_text = compare("text", *documents, arguments.rounds, {})
    rows = {name: [speed, of_text.get(name)] for name, speed in speeds.items()}
    tables.show("learner", ["Million rows a second", "Clicks", "Text"], rows)


if __name__ == "__main__":
    main()
