"""L-BFGS-B: the generalised Cauchy point, the subspace minimisation, and a line search.

Sections and symbols are those of Byrd, Lu, Nocedal and Zhu, A Limited Memory Algorithm for Bound
Constrained Optimization, 1995. The model's Hessian is `B = θI − W M Wᵀ`, with `W = [Y, θS]`.

Unlike the paper's, each pair is scaled to sᵀy = 1, which leaves B as it is and makes D = I. Shapes
are fixed: unused pairs are zero, and a mask stands for Z, which selects the free variables. The
products of S and Y are formed anew in each iteration, in O(m²n), where the paper updates them.

An iteration stores the previous one's pair first, and tests for convergence last. The curvature
test is `quasi_newton`'s, not the paper's sᵀy > eps ‖y‖², and the stopping test is
`gradient.after_step`, not its bound on ‖P(x − g) − x‖∞.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import checks, protocol, recipes, trees
from optax_ext._src.core.bounds import Box, bounds, check_bounds, check_numbers
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.protocol import LinesearchState, Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.linalg.products import matmul
from optax_ext._src.linesearch.transforms import default_linesearch
from optax_ext._src.second_order import quasi_newton
from optax_ext._src.second_order.lbfgs import LimitedMemory
from optax_ext._src.second_order.quasi_newton import QuasiNewtonState
from optax_ext._src.termination import gradient, minimum
from optax_ext._src.termination.candidate import Candidate, Verdict
from optax_ext._src.termination.derivatives import Evaluation, with_gradient, within
from optax_ext._src.termination.gradient import GradientTermination, Point
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree


@protocol.HasGradient.register
class LbfgsbState(NamedTuple):
    report: Report
    iterate: PyTree  # Exactly on its bounds, which `params + updates` can miss by a rounding.
    grad: PyTree
    direction: PyTree  # The pairs. This and the rest are over the flattened parameters.
    # Only its leaves, since `optax.value_and_grad_from_state` needs `value` to be a unique name.
    linesearch: tuple[Array, ...]
    failures: Array  # Consecutive updates that did not move.
    watch: GradientTermination  # The state of the stopping test.


@recipes.staged
def lbfgsb(
    lower: PyTree,
    upper: PyTree,
    *,
    memory_size: int = 10,
    linesearch: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS-B: limited-memory BFGS for `lower ≤ params ≤ upper`.

    A start outside the bounds is moved onto them, and no point outside is evaluated. Its residual
    is the gradient's max-norm, leaving out the parameters at an active bound. Its `update` reads
    the gradient from the keyword `grad`, and ignores its first argument.

    Args:
        lower: A number, or a pytree like the parameters or a prefix of one. None is no bound.
        upper: Likewise.
        memory_size: The number of pairs kept.
        linesearch: By default `ox.wolfe()`.

    Example:
        >>> optimizer = ox.lbfgsb(0.0, jnp.array([1.0, 5.0]))
        >>> solution = ox.minimize(lambda x: jnp.cosh(x - 2).sum(), jnp.zeros(2), optimizer)
        >>> solution.params.round(4).tolist()
        [1.0, 2.0]

    Reference:
        Byrd, Lu, Nocedal and Zhu, A Limited Memory Algorithm for Bound Constrained Optimization,
        1995. Morales and Nocedal, Remark on Algorithm 778, 2011.
    """
    capacity = checks.static_int("memory_size", memory_size)
    search = default_linesearch(linesearch)
    check_numbers(lower, upper)

    def init_direction(x: Array) -> QuasiNewtonState:
        memory = LimitedMemory.empty(capacity, x)
        return QuasiNewtonState(memory, quasi_newton.init_previous(x))

    return within_bounds("lbfgsb", lower, upper, search, init_direction, _update_direction)


def within_bounds(
    name: str,
    lower: PyTree,
    upper: PyTree,
    search: optax.GradientTransformationExtraArgs,
    init_direction: Callable[[Array], PyTree],
    update_direction: Callable[
        [PyTree, Box, Point, Callable[[Array], Array]], tuple[Array, PyTree]
    ],
) -> optax.GradientTransformationExtraArgs:
    """Returns the solver that searches along feasible directions, over flattened parameters.

    `update_direction(state, box, point, objective)` returns the next direction and its new state.
    """

    def init(params: PyTree) -> LbfgsbState:
        x = ravel(params)
        return LbfgsbState(
            protocol.initial_report(params),
            params,
            trees.zeros_like(params),
            init_direction(x),
            tuple(trees.as_arrays(jax.tree.leaves(search.init(x)))),
            jnp.zeros((), jnp.int32),
            GradientTermination.init(x),
        )

    def step(
        state: Any, params: PyTree, *, value: Any, grad: PyTree, value_fn: Any, tol: Any, **_: Any
    ) -> LbfgsbState:
        box = bounds(lower, upper, params).flat()
        x_given = ravel(params)

        def objective(x: Array) -> Array:
            # This is clip(x), but with a derivative of 1 on a bound, where clip's is 1/2.
            inside = jnp.where(box.clip(x) == x, x, lax.stop_gradient(box.clip(x)))
            return value_fn(unravel(inside, params)).astype(x.dtype)

        def make_point(x: Array, value: Array, grad: Array) -> Point:
            free_grad = box.projected_gradient(x, grad)  # g, with 0 at each active bound.
            return Point(x, value, grad, free_grad, jnp.abs(free_grad).max())

        def evaluate(x: Array) -> tuple[Array, Array]:
            return materialize(jax.value_and_grad(objective)(x))

        x = box.clip(x_given)
        given = jnp.asarray(value, x.dtype), ravel(trees.cast_like(grad, params))
        was_outside = jnp.any(x != x_given)
        old = make_point(x, *branches.run_if(was_outside, lambda _: evaluate(x), given))
        direction, pairs = update_direction(state.direction, box, old, objective)

        search_state = jax.tree.unflatten(jax.tree.structure(search.init(x)), state.linesearch)
        keywords = {"value": old.value, "grad": old.grad, "value_fn": objective}
        if isinstance(search_state, LinesearchState):  # Ours goes no further than the first bound.
            _, searched = search.update(direction, search_state, x, **keywords, _box=box)
            x_new = box.along(x, searched.learning_rate, direction)
            x_new = jnp.where(searched.failures > 0, x, x_new)
            new = make_point(x_new, searched.value, searched.grad)
        else:  # Not in the paper: another search's step is projected, and kept only if it descends.
            move, searched = search.update(direction, search_state, x, **keywords)
            x_new = box.clip(x + move)
            new = make_point(x_new, *evaluate(x_new))
            new = trees.where(new.finite & (new.value < old.value), new, old)

        failures = jnp.where(jnp.all(new.params == x), state.failures + 1, 0)
        # After termination the problem may be a new one, so the stopping test starts again.
        has_terminated = state.report.status != int(Status.RUNNING)
        termination, status = gradient.after_step(
            trees.where(has_terminated, GradientTermination.init(x), state.watch),
            old,
            new,
            tol,
            failures,
            lambda perturbed: evaluate(box.clip(perturbed))[1],
            trees.precision(params, value),
        )
        status = first_status((box.invalid, Status.INVALID_INPUT), (True, status))
        return LbfgsbState(
            Report(new.value, new.residual, status),
            unravel(new.params, params),
            unravel(new.grad, params),
            pairs,
            tuple(trees.cast_like(jax.tree.leaves(searched), list(state.linesearch))),
            failures,
            termination,
        )

    def optimality(params: PyTree, grad: PyTree, *args: Any) -> PyTree:
        box = bounds(lower, upper, params).flat()
        return unravel(box.projected_gradient(ravel(params), ravel(grad)), params)

    def project(params: PyTree) -> PyTree:
        return unravel(bounds(lower, upper, params).flat().clip(ravel(params)), params)

    def certify(candidate: Candidate) -> Verdict:
        objective, args = candidate.objective, candidate.args
        assert objective is not None

        def evaluate(params: PyTree, seed: Array) -> Evaluation:
            evaluation = with_gradient(objective)(params, seed, *args)
            return within(evaluation, params, *bounds(lower, upper, params))

        verdict = minimum.certify(candidate, evaluate)
        # The state's gradient is not projected.
        return verdict._replace(grad=jax.grad(objective)(verdict.params, *args))

    spec = SolverSpec(
        optimality,
        protocol.objective_value,
        project=project,
        check=functools.partial(check_bounds, lower, upper),
        certify=certify,
    )
    return make_solver(name, init, step, spec, needs=["value", "grad", "value_fn"])


def _update_direction(
    state: QuasiNewtonState, box: Box, point: Point, objective: Any
) -> tuple[Array, QuasiNewtonState]:
    """Returns the search direction, and the memory with the newest pair."""
    x, grad = point.params, point.grad
    pair, previous = quasi_newton.next_pair(state.previous, x, grad)
    memory = state.memory.update(pair, grad)
    model = CompactRepresentation.of(memory)
    middle = jnp.linalg.inv(model.middle_inverse())  # M.
    x_cauchy = cauchy_point(model, middle, box, x, grad)
    model_direction = subspace_minimisation(model, middle, box, x, grad, x_cauchy) - x  # x̄ − x.
    # Not in the paper: a projected steepest-descent step, before the first pair (where the paper
    # has B = I), after a failed search, and where rounding has spoilt the model.
    gradient_step = quasi_newton.steepest_descent_step(x, point.optimality, pair.search_failed)
    fallback = box.clip(x - gradient_step) - x
    descends = matmul(grad, model_direction) < 0
    usable = ~previous.restarted & descends & jnp.isfinite(model_direction).all()
    previous = previous._replace(restarted=~usable)  # The next pair then replaces all the others.
    direction = jnp.where(usable, model_direction, fallback)
    return direction, QuasiNewtonState(memory, previous)


class CompactRepresentation(NamedTuple):
    """The factors of B (section 3), with the pairs in the order of the ring buffer."""

    theta: Array  # yᵀy / sᵀy of the newest pair.
    wt: Array  # Wᵀ, of shape (2m, n).
    sy_lower: Array  # L: sᵢᵀyⱼ where pair i is newer than pair j, and otherwise 0.
    padding: Array  # 1 on the diagonal for each unused pair, so that M⁻¹ is nonsingular.

    @classmethod
    def of(cls, memory: LimitedMemory) -> "CompactRepresentation":
        # `index_of` is (newest − age) mod m, so it also maps an index to its age.
        ages = memory.index_of(jnp.arange(memory.capacity, dtype=jnp.int32))
        is_used = (ages < memory.num_pairs)[:, None]
        s = jnp.where(is_used, memory.steps, 0)  # Sᵀ: a pair is a row.
        y = jnp.where(is_used, memory.changes, 0)
        theta = 1 / memory.scale
        padding = jnp.diag(~is_used[:, 0]).astype(s.dtype)
        sy_lower = jnp.where(ages[:, None] < ages[None, :], matmul(s, y.T), 0)
        return cls(theta, jnp.concatenate([y, theta * s]), sy_lower, padding)

    def middle_inverse(self, is_free: Array | None = None) -> Array:
        """Returns `M⁻¹ = [[−D, Lᵀ], [L, θ SᵀS]]`, or with `is_free`, `K = M⁻¹ − WᵀZ ZᵀW / θ`."""
        y, theta_s = jnp.split(self.wt, 2)
        top_left = -jnp.eye(len(y), dtype=y.dtype)
        bottom_left = self.sy_lower
        if is_free is not None:
            free_y_over_theta = jnp.where(is_free[None], y, 0) / self.theta
            top_left -= matmul(free_y_over_theta, free_y_over_theta.T) * self.theta  # YᵀZ ZᵀY / θ.
            bottom_left -= matmul(theta_s, free_y_over_theta.T)  # SᵀZ ZᵀY.
            # SᵀS − SᵀZ ZᵀS is SᵀS over the variables at a bound.
            theta_s = jnp.where(is_free[None], 0, theta_s)
        bottom_right = matmul(theta_s, theta_s.T) / self.theta + self.padding
        return jnp.block([[top_left, bottom_left.T], [bottom_left, bottom_right]])


def cauchy_point(
    model: CompactRepresentation, middle: Array, box: Box, x: Array, grad: Array
) -> Array:
    """Returns xᶜ, the model's first local minimiser along the projected path P(x + t d).

    This is algorithm CP of section 4, where `middle` is M. Here d is −g scaled to a max-norm of 1,
    and t is measured from x on every segment, where the paper has Δt from the last breakpoint.
    """
    free_grad = box.projected_gradient(x, grad)  # g, with 0 where the paper has tᵢ = 0.
    grad_norm = jnp.abs(free_grad).max()
    d = -trees.normalised(free_grad)
    breakpoints = box.max_steps(x, d)  # tᵢ, but infinite wherever dᵢ = 0.

    def segment_minimiser(dd: Array, p: Array, c_bound: Array) -> Array:
        """Returns t = −f′/f″ on the line through one segment, with f′ taken at t = 0.

        That line is x + z + t d, where z moves the variables that have reached a bound and d the
        others, so dᵀz = 0. `dd` is dᵀd, `p` is Wᵀd, and `c_bound` is Wᵀz: the paper's c − t p.
        """
        mp = matmul(p, middle)
        f_prime = -grad_norm * dd - (mp * c_bound).sum(-1)  # gᵀd + dᵀB z.
        f_double_prime = model.theta * dd - (mp * p).sum(-1)  # dᵀB d.
        # Not in the paper: a floor. B is positive definite, but the subtraction can cancel.
        return -f_prime / jnp.maximum(f_double_prime, jnp.finfo(x.dtype).eps * model.theta * dd)

    def search_all_segments(_: Array) -> Array:
        """Returns t at xᶜ. Cumulative sums replace the paper's loop: row j is segment j."""
        order = jnp.argsort(breakpoints)
        t_end, sorted_d, w = breakpoints[order], d[order], model.wt.T[order]
        t_start = jnp.concatenate([jnp.zeros(1, x.dtype), t_end[:-1]])
        dd = lax.cumsum(sorted_d * sorted_d, reverse=True)
        p = lax.cumsum(sorted_d[:, None] * w, reverse=True)
        c_terms = jnp.where(t_end < jnp.inf, t_end * sorted_d, 0)[:, None] * w
        t = segment_minimiser(dd, p, jnp.cumsum(c_terms, 0) - c_terms)
        t = jnp.where(dd > 0, jnp.maximum(t, t_start), t_start)  # Δt_min ≥ 0.
        stops = t < t_end  # Δt_min < Δt. If it never holds, every variable ends on a bound.
        return jnp.where(stops.any(), t[jnp.argmax(stops)], t_end[-1])

    # A minimiser on the first segment needs no sort.
    p = matmul(model.wt, d)
    t = segment_minimiser(matmul(d, d), p, jnp.zeros_like(p))
    t = branches.run_if(t > breakpoints.min(), search_all_segments, t)
    return box.along(x, t, d)


def subspace_minimisation(
    model: CompactRepresentation, middle: Array, box: Box, x: Array, grad: Array, x_cauchy: Array
) -> Array:
    """Returns x̄, from the model's minimiser over the variables that are free at xᶜ.

    This is the direct primal method of section 5.1. Where the paper solves N v = M WᵀZ r̂ᶜ, this
    multiplies both sides by M⁻¹, and solves with the symmetric K = M⁻¹N.
    """
    theta, wt = model.theta, model.wt
    is_free = (x_cauchy > box.lower) & (x_cauchy < box.upper)
    z = x_cauchy - x
    c = matmul(wt, z)  # The paper has it from algorithm CP.
    model_grad = grad + theta * z - matmul(matmul(middle, c), wt)  # g + B z.
    r_over_theta = jnp.where(is_free, model_grad, 0) / theta  # The reduced gradient r̂ᶜ, over θ.
    # d̂ᵘ = −(ZᵀB Z)⁻¹ r̂ᶜ = −r̂ᶜ / θ − ZᵀW v / θ², by the Sherman-Morrison-Woodbury formula.
    v_over_theta = jnp.linalg.solve(model.middle_inverse(is_free), matmul(wt, r_over_theta))
    d_u = -r_over_theta - jnp.where(is_free, matmul(v_over_theta, wt), 0) / theta
    # Morales and Nocedal, 2011: project onto the box if that gives a descent direction, and
    # otherwise truncate at the first bound, as the 1995 paper always does.
    projected = box.clip(x_cauchy + d_u)
    alpha_star = jnp.minimum(box.max_steps(x_cauchy, d_u).min(), 1)
    truncated = box.along(x_cauchy, alpha_star, d_u)
    return jnp.where(matmul(grad, projected - x) < 0, projected, truncated)
