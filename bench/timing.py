"""Interleaved timing, so that a busy moment hits every contender alike."""

import importlib.metadata
import os
import platform
import time

import jax

POLL_SECONDS = 0.02  # Two of Linux's longest ticks, at which it counts other threads' time.
MAX_POLLS = 25


def print_setup(*peers):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", *peers))
    device = jax.devices()[0].device_kind
    print(f"Python {platform.python_version()}, {versions}; {device}, {os.cpu_count()} cores\n")


def wait_until_idle():
    """OpenBLAS's threads spin for 0.1 s after a call, and would slow the next contender."""
    for _ in range(MAX_POLLS):
        start = time.process_time()
        time.sleep(POLL_SECONDS)
        if time.process_time() - start < POLL_SECONDS / 4:
            return


def race(contenders, rounds):
    """Times `run(prepare())` for each `name: (prepare, run)`.

    Returns, for each name, the seconds of the first call (which compiles), the best of the others,
    and the last result.
    """
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(1 + rounds):
        for name, (prepare, run) in contenders.items():
            argument = jax.block_until_ready(prepare())
            wait_until_idle()
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run(argument))
            seconds[name].append(time.perf_counter() - start)
    return {name: (times[0], min(times[1:]), results[name]) for name, times in seconds.items()}
