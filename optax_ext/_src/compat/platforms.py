"""The platform that code is traced for. Every branch on it asks here, which a test holds."""

import jax


def current() -> str:
    """Returns "cpu", "gpu" or "tpu". `jax.default_backend` does not follow `jax.default_device`."""
    device = jax.config.values["jax_default_device"]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def is_cpu() -> bool:
    return current() == "cpu"
