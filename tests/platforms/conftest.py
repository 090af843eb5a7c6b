import jax
import pytest


@pytest.fixture
def pretend(monkeypatch):
    """Makes the library trace for another platform, though the CPU runs its code."""

    def pretend(platform):
        jax.clear_caches()
        monkeypatch.setattr(jax, "default_backend", lambda: platform)

    yield pretend
    jax.clear_caches()
