"""FTRL in memory beside Vowpal Wabbit, under the installed JAX. Run it in one environment for each.

python bench/jax_versions.py
"""

import tempfile
from pathlib import Path

import ftrl_peers as peers
import jax
import numpy as np
import sparse_learner
import tables
from timing import print_setup, race

ROWS, ROUNDS = 1_000_000, 7


def main():
    print_setup("vowpalwabbit")
    x, y = sparse_learner.clicks(ROWS, peers.BITS)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "ours": sparse_learner.ours(sparse_learner.FTRL, x, y),
            "peer": peers.vowpal_wabbit(x, y, Path(folder)),
        }
        (_, ours, our_loss), (_, peer, peer_loss) = race(contenders, ROUNDS).values()
    np.testing.assert_allclose(our_loss(), peer_loss(), atol=1e-4)
    row = {f"jax {jax.__version__}": [ROWS / ours / 1e6, ROWS / peer / 1e6, peer / ours]}
    tables.show(
        "jax-versions", ["Million rows a second", "`ftrl`", "Vowpal Wabbit", "Speed-up"], row
    )


if __name__ == "__main__":
    main()
