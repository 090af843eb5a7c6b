"""The solvers' contract for whole solves outside `jit`, where they share certificates."""

import jax
import numpy as np
import pytest
import solver_cases
from solver_cases import DISTINCT, EXEMPT, SEARCHES, TARGET, Solver, solved
from support import aligned, assert_close, busy_device, compiles
from sweeps import slow_except
from test_contract import tree

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", slow_except(DISTINCT, "lbfgs", "linear_cg", "backtracking"))
def test_each_call_solves_todays_problem_from_one_compilation(name, monkeypatch):
    target = TARGET.copy()
    monkeypatch.setattr(solver_cases, "TARGET", target)  # Its functions read this global.
    start = aligned(np.ones(4, np.float32))
    first = Solver.on(name, start).whole()
    found, expected = [solved(name, first, start)], [target[:4].copy()]
    has_arrays = name in ("linear_cg", "linear_least_squares", "smo", *SEARCHES)
    with busy_device(), compiles(0):
        for optimizer in (None, None if has_arrays else first):
            target[:], start[:] = target / 2, 1
            found.append(solved(name, optimizer or Solver.on(name, start).whole(), start))
            expected.append(target[:4].copy())
            start[:] = np.nan
        last = found[-1]
        found.append(solved(name, Solver.on(name, start).whole(), last.params, state=last.state))
    assert_close([solution.params for solution in found], [*expected, expected[-1]], 1e-4)


KEEP_SHARDING = [name for name in DISTINCT if name not in EXEMPT["sharding"]]
SHARDED = [
    # On explicit axes, whatever a search's tree makes would have to be sharded alike.
    *(f"{name}-Explicit" for name in DISTINCT if name not in SEARCHES),
    # Automatic axes are XLA's to handle, so `newton` stands for the methods that flatten.
    *(f"{name}-Auto" for name in [*KEEP_SHARDING, *sorted(SEARCHES), "newton"]),
]


@pytest.mark.parametrize("variant", slow_except(SHARDED, "lbfgs-Auto", "lbfgs-Explicit"))
def test_works_on_sharded_parameters(variant):
    name, axis_type = variant.split("-")
    axis_types = (jax.sharding.AxisType[axis_type],)
    mesh = jax.make_mesh((2,), ("x",), axis_types, devices=jax.devices("cpu"))
    sharding, params = jax.NamedSharding(mesh, jax.P("x")), tree(0)["bias"]
    case = Solver.on(name, params)
    unbounded = {"lower": None, "upper": None}  # Bounds would bring in `lbfgsb`.
    optimizer = case.whole(case.build(**unbounded if name == "augmented_lagrangian" else {}))
    with jax.set_mesh(mesh):
        found = solved(name, optimizer, jax.device_put(params, sharding))
    assert_close(found.params, TARGET[:4], 1e-4)
    for leaf in jax.tree.leaves((found.params, found.state)):
        if name in KEEP_SHARDING and leaf.shape[-1:] == params.shape:
            assert leaf.sharding.shard_shape(leaf.shape)[-1] == 2
