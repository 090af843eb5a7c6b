"""The platform that code is traced for. Every branch on it asks here, which a test holds."""

from typing import Any

import jax


def default_device() -> Any:
    """Returns the device or platform that the user has chosen, or None."""
    config: Any = jax.config  # Its `values` would take 50 µs.
    return config.jax_default_device


def current() -> str:
    """Returns "cpu", "gpu" or "tpu". `jax.default_backend` does not follow `jax.default_device`."""
    device = default_device()
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def is_cpu() -> bool:
    return current() == "cpu"
