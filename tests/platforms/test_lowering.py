"""Every method lowers for a GPU and a TPU, and the code for them gives the CPU's results."""

import re
from pathlib import Path

import jax
import pytest
from platforms.cases import RUNS
from support import assert_close
from sweeps import slow_except

import optax_ext as ox
from optax_ext._src.tracing import placement

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="pretends on a CPU")
# For each module that branches on the platform, a run that goes through it.
BRANCHES = {
    "compat/matmul.py": "bfgs",
    "compat/reductions.py": "lbfgs-large",
    "compat/scalar_loops.py": "lasso-sparse",
    "compat/xla_cpu.py": "embedding_table",
    "constrained/qp/kkt_system.py": "qp",
    "constrained/sparsity.py": "interior_point-sparse",
    "coordinate/elastic_net/gram.py": "lasso",
    "coordinate/svm_dual/smo.py": "svm",
    "drivers/solve.py": "knapsack",
    "drivers/sweep.py": "sweep",
    "linalg/small_matrices.py": "bfgs",
    "models/gaussian_mixture/maximization.py": "gaussian_mixture-large",
    "models/gaussian_mixture/steps.py": "gaussian_mixture",
    "models/qp.py": "qp",
    "sparse/blocks.py": "learner-batches",
    "sparse/scales.py": "learner-normalized",
    "tracing/float64.py": "bfgs",
    "tracing/interrupts.py": "bfgs",
    "tracing/placement.py": "learner",
    "tracing/staging.py": "bfgs",
}


def test_every_branch_on_the_platform_and_every_model_has_a_run():
    root = Path(ox.__file__).with_name("_src")
    sources = {
        path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")
    }
    asking = r"platforms\.(is_cpu|current)|default_backend|\.platform\b"
    found = {name for name, source in sources.items() if re.search(asking, source)}
    assert found == {*BRANCHES, "compat/platforms.py"}
    assert {name for name in ox.models.__all__ if name.islower()} <= RUNS.keys()


@pytest.mark.parametrize("name", slow_except(list(RUNS), "bfgs", "learner"))
def test_it_lowers_for_a_gpu_and_a_tpu(name, pretend):
    for platform, target in [("gpu", "cuda"), ("tpu", "tpu")]:
        pretend(platform)
        text = jax.jit(RUNS[name]).trace().lower(lowering_platforms=(target,)).as_text()
        assert not re.search("lapack_|xla_cpu_|callback", text)
        # A TPU emulates float64 arithmetic, which the learner's running moments need.
        assert platform == "gpu" or name == "learner-normalized" or "f64" not in text


@pytest.mark.parametrize("name", slow_except(sorted({*BRANCHES.values()}), "sweep", "learner"))
def test_the_code_for_an_accelerator_gives_the_same_result(name, pretend, monkeypatch):
    expected = RUNS[name]()
    monkeypatch.setattr(placement, "host_device", lambda: None)
    pretend("tpu" if name == "bfgs" else "gpu")
    assert_close(RUNS[name](), expected, 1e-4)
