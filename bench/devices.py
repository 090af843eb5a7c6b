"""The sparse learner on one device, and with its table split over two devices or two processes.

python bench/devices.py [--rows N] [--rounds N]
"""

import argparse
import json
import socket
import subprocess
import sys

import ftrl_peers as peers
import jax
import numpy as np
import synthetic
import tables
from timing import print_setup, race

import optax_ext as ox

FTRL = ox.ftrl(peers.ALPHA, beta=peers.BETA, l1=peers.L1, l2=peers.L2)
BITS, MOST_STEPS = 22, 512  # On a mesh, where a small step is mostly waiting.
CASES = [(size, 1) for size in (1, 16, 256, 4096)] + [(4096, 16)]  # Batch size and models.
LAYOUTS = {"1 device": (1, 1), "2 devices": (1, 2), "2 processes": (2, 1)}  # And devices in each.


def measure(arguments):
    """Runs in a process of its own, since JAX fixes its devices at the start."""
    num_processes, num_devices = LAYOUTS[arguments.layout]
    jax.config.update("jax_num_cpu_devices", num_devices)
    if num_processes > 1:
        address = f"127.0.0.1:{arguments.port}"
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, num_processes, arguments.rank, **options)
    mesh = jax.make_mesh((jax.device_count(),), ("x",)) if jax.device_count() > 1 else None
    found = []
    for batch_size, models in CASES:
        size = 2**BITS // models
        indices, y = synthetic.Clicks(size).draw(arguments.rows)
        shared = min(arguments.rows, MOST_STEPS * batch_size)
        own = slice(arguments.rank, shared if mesh else None, num_processes)
        rows = ox.SparseRows.from_indices(indices[own], y[own])
        options = {"batch_size": batch_size, "num_models": models if models > 1 else None}
        learner = ox.linear_learner(FTRL, size, mesh=mesh, **options)

        def run(state, learner=learner, rows=rows):
            return learner.learn(state, rows, donate=True)[1]

        _, seconds, margins = race({"": (learner.init, run)}, arguments.rounds)[""]
        first = np.reshape(margins, (len(rows), -1))[:: 2 // num_processes, 0]
        loss = peers.log_loss(first[: shared // 2], y[:shared:2])
        found.append((len(rows) * num_processes / seconds, float(loss)))
    print(json.dumps(found))


def started(layout):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, *sys.argv, "--layout", layout, "--port", str(port), "--rank"]
    processes = [
        subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE)
        for rank in range(LAYOUTS[layout][0])
    ]
    outputs = [process.communicate()[0] for process in processes]
    return np.array(json.loads(outputs[0].splitlines()[-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**18)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layout", choices=LAYOUTS, help=argparse.SUPPRESS)
    parser.add_argument("--port", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.layout:
        return measure(arguments)
    print_setup()
    speeds, losses = np.array([started(layout) for layout in LAYOUTS]).T
    np.testing.assert_allclose(losses, np.broadcast_to(losses[:, :1], losses.shape), atol=1e-5)
    names = [
        f"batches of {size:,}" + f", for {models} models" * (models > 1) for size, models in CASES
    ]
    rows = dict(zip(["single rows", *names[1:]], speeds / 1e6, strict=True))
    tables.show("devices", ["Million rows a second", *LAYOUTS], rows)
    print("Microseconds for a step of one row:", ", ".join(f"{1e6 / own:.1f}" for own in speeds[0]))


if __name__ == "__main__":
    main()
