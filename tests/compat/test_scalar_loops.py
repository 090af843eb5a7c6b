import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from optax_ext._src.compat import xla_cpu
from optax_ext._src.compat.scalar_loops import loop

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA on a CPU")


def test_stores_by_scatter_give_the_same_sums_and_stay_out_of_kernels(monkeypatch):
    monkeypatch.setattr(xla_cpu, "STORES_IN_PLACE", False)
    indices = np.random.default_rng(0).integers(5000, size=9000, dtype=np.int32)

    @jax.jit
    def count(indices):
        def body(memory, entry, counts):
            return memory.add(counts, memory.get(indices, entry), 1.0)

        return loop(len(indices), body, jnp.zeros(5000))

    assert_close(count(indices), np.bincount(indices, minlength=5000))
    assert not re.search("dynamic_update_slice|xla_cpu_small_call", count.lower(indices).as_text())


@pytest.mark.skipif(not xla_cpu.STORES_IN_PLACE, reason="this jax would copy the arrays")
def test_a_loop_over_several_large_arrays_is_one_kernel(tmp_path):
    """Only a trace shows it: the compiled program's text has the mark either way."""
    steps, ones = 1000, np.ones(2**17, np.float32)

    @jax.jit
    def run(steps, a, b, c, d):
        def body(memory, index, carry):
            first, second = memory.get(a, index), memory.get(b, index)
            return memory.add(carry[0], index, first), memory.add(carry[1], index + 1, second)

        return loop(steps, body, (c, d))

    arrays = [jnp.asarray(k * ones) for k in (1, 2, 0, 0)]
    assert_close([total.sum() for total in run(steps, *arrays)], [steps, 2 * steps])
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(run(steps, *arrays))
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    lines = (line for plane in profile.planes for line in plane.lines)
    assert 0 < sum(1 for line in lines for _ in line.events) < steps
