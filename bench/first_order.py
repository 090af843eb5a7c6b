"""One compiled step of each first-order method, beside Optax's.

python bench/first_order.py [--rounds N]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tables
from timing import print_setup, race

import optax_ext as ox

PEERS = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    **{
        name: getattr(optax, name)
        for name in ("adagrad", "adadelta", "rmsprop", "adam", "adamax", "nadam")
    },
}
MODELS = {
    "1 array of 4,000,000": [(4_000_000,)],
    "24 arrays, 790,000 in all": [(256, 256), (256,)] * 12,
    "1 array of 1,000": [(1000,)],
}
STEPS = 20


def contender(optimizer, grads):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def prepare():
        params = jax.tree.map(jnp.ones_like, grads)
        return step(params, optimizer.init(params), grads)

    def run(carry):
        for _ in range(STEPS):
            carry = step(*carry, grads)
        return carry[0]

    return prepare, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds, random = parser.parse_args().rounds, np.random.default_rng(0)
    print_setup("optax")
    rows = {}
    for name, peer in PEERS.items():
        cells = rows[f"`{name}`"] = []
        for shapes in MODELS.values():
            grads = [jnp.asarray(random.normal(size=shape), jnp.float32) for shape in shapes]
            pair = {"ours": getattr(ox, name)(0.01), "Optax": peer(0.01)}
            results = race({key: contender(value, grads) for key, value in pair.items()}, rounds)
            (_, ours, found), (_, theirs, expected) = results.values()
            np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
            cells.append(theirs / ours)
    tables.show("first-order", ["Speed-up", *MODELS], rows)
    tables.speed_up("a first-order step, median", "Optax", np.median(list(rows.values())))


if __name__ == "__main__":
    main()
