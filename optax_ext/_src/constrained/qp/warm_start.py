"""The state of a QP's result, and the run that starts from it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained.problem import Multipliers
from optax_ext._src.constrained.qp import solver
from optax_ext._src.constrained.qp.kkt_system import System
from optax_ext._src.constrained.qp.problem import Scaling
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.protocol import Report
from optax_ext._src.core.status import Status
from optax_ext._src.linalg import matrices
from optax_ext._src.tracing import branches


@protocol.Describes.register
class QPState(NamedTuple):
    report: Report
    iterate: Array
    multipliers: Multipliers
    # The bits of a `Workspace`, which float32 would round. One of another length is ignored.
    workspace: Array

    @property
    def advice(self) -> dict[Status, str]:
        return {
            Status.MAX_STEPS: "Raise max_steps, or go on with state=.",
            Status.NONFINITE: "The data hold a NaN, or an infinity that is no absent limit.",
            Status.STALLED: (
                "Rounding ended the progress, as it does where the problem is all but infeasible "
                "or unbounded. Centre the variables, use float64 data, or loosen tol."
            ),
            Status.NOT_POSITIVE_DEFINITE: "P is indefinite. Use ox.interior_point.",
            Status.INFEASIBLE: "The constraints whose ox.multipliers are not 0 are in conflict.",
            Status.UNBOUNDED: "The objective falls for ever from params, along aux.",
            Status.INVALID_INPUT: "P is triangular, or tol or max_steps is impossible.",
        }

    @property
    def shown(self) -> dict[str, Array]:
        return {}


class Workspace(NamedTuple):
    """What can be computed again, and the data that it was computed for."""

    matrices: Any
    vectors: Any
    is_convex: Array  # False in an empty workspace too.
    equilibrating: Scaling
    cost: Array
    run: solver.Run

    def bits(self) -> Array:
        dtype = self.cost.dtype
        flat = jnp.concatenate([leaf.ravel().astype(dtype) for leaf in jax.tree.leaves(self)])
        return lax.bitcast_convert_type(flat, jnp.uint32).ravel()

    def from_bits(self, bits: Array) -> "Workspace":
        """Returns one that has the types of this one."""
        leaves, structure = jax.tree.flatten(self)
        dtype = self.cost.dtype
        words = bits.reshape(-1, 2) if dtype.itemsize == 8 else bits
        sizes = [math.prod(leaf.shape) for leaf in leaves]
        parts = zip(lax.split(lax.bitcast_convert_type(words, dtype), sizes), leaves, strict=True)
        return jax.tree.unflatten(structure, [x.reshape(y.shape).astype(y.dtype) for x, y in parts])


def _identity(system: System) -> tuple[Any, Any]:
    """Returns what tells one problem's matrices from another's, and the same for its vectors."""
    problem = system.problem
    entries = matrices.entries(problem.P), matrices.entries(problem.A)
    pattern = None if system.layout is None else system.layout.fingerprint
    return (entries, pattern), (problem.q, problem.h, problem.is_eq, problem.is_ineq)


def numbers(system: System) -> Any:
    """Returns the arrays that must be finite."""
    (entries, _), (q, h, *_) = _identity(system)
    return entries, q, h


def empty_workspace(system: System) -> Workspace:
    problem = system.problem

    def example() -> Workspace:
        scaling = Scaling(problem.q, problem.h, problem.q[0])
        factor = system.empty_factor()
        run = solver.start(system, scaling, (problem.q, problem.h), problem.h, factor)
        return Workspace(*_identity(system), jnp.array(False), scaling, scaling.cost, run)

    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(example))


def prepare(
    system: System, old: Workspace, x: Array, z: Array
) -> tuple[System, Scaling, Workspace]:
    """Returns the scaled system, and the workspace to start from. `x` and `z` are the user's.

    With the matrices of `old`, its scaling and its factor are kept. With its vectors too, a run
    that was cut short goes on.
    """
    problem, identity = system.problem, _identity(system)
    same_matrices = old.is_convex & trees.all_true(jnp.equal, identity[0], old.matrices)
    is_convex, equilibrating = branches.run_if(
        ~same_matrices,
        lambda _: (system.is_convex(), Scaling.equilibrating(problem)),
        (old.is_convex, old.equilibrating),
    )
    scaling = equilibrating.balanced(problem, jnp.where(same_matrices, old.cost, 0))
    system = system._replace(problem=problem.scaled(scaling))

    point = x / scaling.columns, z * scaling.cost / scaling.rows
    point = trees.where(trees.all_true(jnp.isfinite, point), point, trees.zeros_like(point))
    weights = jnp.where(same_matrices & (scaling.cost == old.cost), old.run.weights, -1)
    run = solver.start(system, scaling, point, weights, old.run.factor)
    goes_on = same_matrices & trees.all_true(jnp.equal, identity[1], old.vectors)
    goes_on &= old.run.report.status == int(Status.RUNNING)
    # Both have the same factor, which is too large to select for nothing.
    run = trees.where(goes_on, old.run._replace(factor=None), run._replace(factor=None))
    run = run._replace(factor=old.run.factor)
    return system, scaling, Workspace(*identity, is_convex, equilibrating, scaling.cost, run)
