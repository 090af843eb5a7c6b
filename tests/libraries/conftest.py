import pytest


@pytest.fixture(autouse=True, scope="module")
def _quickly(quick_compilation):
    """Each test here compiles a model to run it for a moment."""
