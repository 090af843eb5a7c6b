"""The result of a solve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.core.protocol import Describes
from optax_ext._src.core.status import Status
from optax_ext._src.types import PyTree

MAX_SHOWN = 400  # Characters of one field in a `repr`.
_ADVICE = {
    Status.MAX_STEPS: "Raise max_steps, go on with state=, or try a stronger method.",
    Status.NONFINITE: (
        "A value or derivative was NaN or infinite. Check the start and the data. If the method "
        "has a learning rate, lower it."
    ),
    Status.LINESEARCH_FAILED: (
        "No step lowered the value, though the gradient predicts one. Look for a kink, the edge of "
        "the domain (use ox.lbfgsb for bounds), noise or a wrong gradient."
    ),
    Status.STALLED: (
        "It stopped short of a solution that it could prove. Often float32 cannot hold one, or the "
        "problem is too large to refine in float64, has a callback, or runs on a TPU. Centre and "
        "scale the data, use float64, or loosen tol."
    ),
    Status.PLATEAU: (
        "The objective levels off here without a minimum. If it only tends to its lowest value, as "
        "a logistic loss does on separable classes, add a penalty. Otherwise start nearer the data."
    ),
    Status.NOT_POSITIVE_DEFINITE: (
        "The curvature is not positive in some direction, so this is no minimum. Conjugate "
        "gradient needs a positive definite matrix and preconditioner."
    ),
    Status.INFEASIBLE: (
        "The constraints cannot all hold near this point. Check their signs (ineq must be at most "
        "0), see which fail with ox.kkt, or try another start."
    ),
    Status.UNBOUNDED: "The value reached the dtype's limit. Check its sign, or add bounds.",
    Status.INVALID_INPUT: (
        "A traced argument is impossible. Outside jit, the error names it. Or else jac_sparsity or "
        "hess_sparsity lacks an entry."
    ),
    Status.NOT_MONOTONE: (
        "A step lowered the value, which a right one never does. Check that m_step or "
        "best_coordinate maximises it, and that a prior or penalty is in both."
    ),
    Status.STOPPED: "The callback ended the run. To go on, pass these params, and state=.",
}


class History(NamedTuple):
    """Entry k is from after step k + 1. Those from `num_steps` on repeat the last."""

    value: Array
    residual: Array
    params: PyTree  # With `history="params"`; otherwise None.


class Solution(NamedTuple):
    """What `minimize`, `solve` and the models return. It is a pytree."""

    params: PyTree  # After a failure, the best finite point seen.
    value: Array
    aux: PyTree  # The objective's second output at `params`, or a model's statistics.
    residual: Array  # How far the optimality condition is from holding: what `tol` bounds.
    status: Array  # A `Status`, as int32.
    num_steps: Array
    state: PyTree  # The optimizer's. Pass it back to continue.
    history: History | None

    @property
    def success(self) -> Array:
        """Whether the status is `CONVERGED`."""
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        return summary(self, {"params": self.params})


def summary(solution: Solution, first: dict[str, PyTree], table: Sequence[str] = ()) -> str:
    """Returns a `repr`: the status and its advice, `table`, the fields `first`, and the rest."""
    outcome = solution.status
    advice: list[str] = []
    if isinstance(outcome, Array | np.ndarray | np.integer) and not checks.is_traced(outcome):
        codes, counts = np.unique(outcome, return_counts=True)
        if set(codes.tolist()) <= set(Status):  # `jax.tree.map` may have put anything there.
            found = [Status(code) for code in codes.tolist()]
            names = (f"{n} {status.name}" for n, status in zip(counts, found, strict=True))
            outcome = ", ".join(names) if outcome.ndim else found[0].name  # type: ignore[assignment]
            known = solution.state.advice if isinstance(solution.state, Describes) else _ADVICE
            advice = [f"# {s.name}: {known[s]}" for s in found if s in known]
    shown = first | {name: getattr(solution, name) for name in ("value", "residual", "num_steps")}
    if isinstance(solution.state, Describes):
        shown |= {f"state.{name}": part for name, part in solution.state.shown.items()}
    with np.printoptions(threshold=20):
        fields = [f"{name}={_brief(field)}," for name, field in shown.items()]
    lines = [f"status={outcome},", *advice, *table, *fields]
    return "".join([f"{type(solution).__name__}(\n", *(f"  {line}\n" for line in lines), ")"])


def _brief(field: PyTree) -> str:
    text = str(field)
    return text if len(text) <= MAX_SHOWN else text[:MAX_SHOWN] + " ..."
