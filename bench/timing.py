"""Interleaved timing, so that a busy moment hits every contender alike."""

import importlib.metadata
import os
import platform
import time

import jax


def print_setup(*peers):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", *peers))
    device = jax.devices()[0].device_kind
    print(f"Python {platform.python_version()}, {versions}; {device}, {os.cpu_count()} cores\n")


def race(contenders, rounds):
    """Times `run(prepare())` for each `name: (prepare, run)`.

    Returns, for each name, the seconds of the first call (which compiles), the best of the others,
    and the last result.
    """
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(1 + rounds):
        for name, (prepare, run) in contenders.items():
            argument = jax.block_until_ready(prepare())
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run(argument))
            seconds[name].append(time.perf_counter() - start)
    return {name: (times[0], min(times[1:]), results[name]) for name, times in seconds.items()}
