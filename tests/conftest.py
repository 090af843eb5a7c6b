import gc
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

# The command would turn it on, in this process and in those that it starts.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", 2)  # For the tests of sharding.
jax.config.update("jax_traceback_in_locations_limit", 0)  # It makes lowering quicker.
if jax.__version_info__ < (0, 11):
    # The suite is nearly all compilation, which these more than halve.
    flags = [
        "--xla_cpu_use_fusion_emitters=false",
        "--xla_cpu_parallel_codegen_split_count=1",
        # Each copies a loop's body to look for its trip count, in every round of simplification.
        "--xla_disable_hlo_passes=while-loop-invariant-code-motion,simplify-while-loops",
    ]
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    jax.config.update("jax_disable_most_optimizations", True)

# Tracing makes millions of objects, which the default threshold would search again and again.
gc.set_threshold(100_000)

SOLVER_FOLDERS = {
    "coordinate",
    "em",
    "constrained",
    "drivers",
    "least_squares",
    "libraries",
    "linesearch",
    "models",
    "platforms",
    "second_order",
    "termination",
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # What the imports made is never garbage.


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which are not ours to ship."""
    folder = Path(os.environ.get("OPTAX_EXT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("OPTAX_EXT_REQUIRE_DATA") else pytest.skip
        stop(f"no data in {folder}: see docs/contributing.md")
    return folder


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _compile_solvers_quickly(request):
    """From jax 0.11 on, the other tests run optimised, as a user's code does."""
    if request.path.parent.name in SOLVER_FOLDERS:
        request.getfixturevalue("quick_compilation")


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules that compile many solvers to run each on a tiny problem."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def optimised_compilation():
    """For a test that runs for longer than it compiles."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def x64(request, monkeypatch):
    # For a NumPy array that a cached trace has closed over, JAX keeps the dtype that it had there.
    for name, value in vars(request.module).items():
        if isinstance(value, np.ndarray):
            monkeypatch.setattr(request.module, name, value.copy())
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    if request.param == "float64":
        request.getfixturevalue("x64")
    return request.param
