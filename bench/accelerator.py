"""The checks and timings that need a GPU or a TPU. Run it in a clone, on a host that has one.

python bench/accelerator.py [--rounds N] [--cpu] [checks] [timings]

`checks` runs each method on the accelerator and on the CPU, and compares the results. `timings`
shows from what size the accelerator is quicker, beside what optax-ext chooses by itself. `--cpu`
lets the CPU stand in for the accelerator, to try the script.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tables
from timing import print_setup, race

import optax_ext as ox

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from platforms.cases import RUNS, on_device


def checks(accelerator, cpu):
    failed = []
    for name, run in RUNS.items():
        try:
            found, expected = (
                jax.tree.leaves(on_device(run, device)) for device in (accelerator, cpu)
            )
            for pair in zip(found, expected, strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4)
        except Exception as error:
            failed.append(name)
            print(f"{name}: {error}", flush=True)
        jax.clear_caches()
    print(f"{len(RUNS) - len(failed)} of {len(RUNS)} runs agree with the CPU.\n")
    return failed


def _logistic(w, x, y):
    return jnp.mean(jnp.logaddexp(0, -y * (x @ w))) + w @ w / 100


def workloads():
    random = np.random.default_rng(0)
    for rows in (10**2, 10**3, 10**4, 10**5, 10**6):
        x = random.normal(size=(rows, 16)).astype(np.float32)
        args = x, np.sign(x[:, 0] + random.normal(size=rows)).astype(np.float32)
        solve = functools.partial(ox.minimize, _logistic, np.zeros(16, np.float32), args=args)
        yield f"a logistic regression on {x.size:,} numbers", lambda solve=solve: solve().params
    indices = random.zipf(1.2, (2**16, 39)) % 2**20
    rows = ox.SparseRows.from_indices(indices, random.integers(2, size=len(indices)))
    for size in (1, 64, 4096):
        learner = ox.linear_learner(ox.ftrl(0.1), 2**20, batch_size=size)
        yield f"FTRL, {size:,} rows a step", lambda on=learner: on.learn(on.init(), rows)[1]
    weights = random.integers(10, 1000, 200).astype(np.float32)
    yield "a knapsack", lambda: ox.models.knapsack(weights + 50, weights, 30_000).value

    def start(a):
        return ox.minimize(lambda x: jnp.sum(jnp.exp(x) - a * x), jnp.zeros(10)).params

    yield "1,024 small solves", lambda: ox.sweep(start, np.linspace(1, 9, 1024))


def timings(accelerator, cpu, rounds):
    def placed(run, device):
        with jax.default_device(device) if device else contextlib.nullcontext():
            return run()

    rows = {}
    for name, run in workloads():
        devices = {"accelerator": accelerator, "cpu": cpu, "chosen": None}
        results = race(
            {at: (lambda d=d: d, functools.partial(placed, run)) for at, d in devices.items()},
            rounds,
        )
        rows[name] = [best * 1e3 for _, best, _ in results.values()]
    tables.show("accelerator", ["Work, ms", "Accelerator", "CPU", "By default"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["checks", "timings"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    accelerator, cpu = jax.devices()[0], jax.devices("cpu")[0]
    if accelerator == cpu and not arguments.cpu:
        sys.exit("JAX sees no GPU or TPU here.")
    print_setup()
    failed = checks(accelerator, cpu) if "checks" in arguments.parts else []
    if "timings" in arguments.parts:
        timings(accelerator, cpu, arguments.rounds)
    if failed:
        sys.exit(f"These differ from the CPU or failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
