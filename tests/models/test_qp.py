"""`qp` against problems with known answers, whose proofs are checked in plain NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import qp_problems
import scipy.optimize
import scipy.sparse
from jax.experimental.sparse import BCOO
from qp_problems import KINDS, case, stored
from support import assert_close, assert_same, compiles, slow

import optax_ext as ox
from optax_ext._src.linalg import sparse_ldl, sparse_ordering

Status = ox.Status


def as_rows(data, multipliers):
    """Returns G, h and z for the limits that are finite, equalities first."""
    eye = np.eye(len(data["q"]))
    G = np.concatenate([data["A_eq"], data["A_ub"], -eye, eye])
    h = np.concatenate([data["b_eq"], data["b_ub"], -data["lower"], data["upper"]])
    z = np.concatenate(multipliers)
    assert not z[np.isinf(h)].any()
    assert (z[len(data["b_eq"]) :] >= 0).all()
    return tuple(part[np.isfinite(h)] for part in (G, h, z))


def assert_proved(problem, found, rtol=1e-8):
    data, x, is_eq = problem.data, found.params, slice(len(problem.data["b_eq"]))
    G, h, z = as_rows(data, ox.multipliers(found))

    def excess(residuals):
        return np.concatenate([residuals, -residuals[is_eq]])

    def assert_within(errors, terms):
        assert (errors <= rtol * terms).all()

    if problem.value == np.inf:
        assert (found.status, found.value) == (Status.INFEASIBLE, np.inf)
        assert_within(abs(z @ G), abs(z) @ abs(G))
        assert h @ z < 0
        return
    assert_within(excess(G @ x - h), abs(excess(abs(G) @ abs(x) + abs(h))))
    if problem.value == -np.inf:
        assert (found.status, found.value) == (Status.UNBOUNDED, -np.inf)
        assert_within(excess(G @ found.aux), abs(excess(abs(G) @ abs(found.aux))))
        assert_within(abs(data["P"] @ found.aux), abs(data["P"]) @ abs(found.aux))
        assert data["q"] @ found.aux < 0
        return
    assert found.success
    assert_within(abs(found.value - problem.value), problem.terms)
    assert_within(abs(x) @ abs(data["P"] @ x + data["q"] + z @ G), problem.terms)
    assert_within(abs(z) @ abs(G @ x - h), problem.terms)


@pytest.mark.parametrize("is_sparse", [False, slow(True)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gets_its_status_and_its_proof_in_any_units(kind, is_sparse):
    for seed in range(12):
        problem = case(kind, seed, density=0.15 if seed % 2 else 1, scale=5 * (seed // 6))
        assert_proved(problem, ox.models.qp(**stored(problem.data, is_sparse=is_sparse)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["semidefinite", "linear", "infeasible", "unbounded"])
def test_a_larger_dense_problem_is_factored_by_lapack(kind):
    problem = case(kind, 0, size=40, num_ub=50, num_eq=10, scale=3)
    assert_proved(problem, ox.models.qp(**problem.data))


@pytest.mark.slow
def test_float32_data_get_no_false_status():
    expected = {np.inf: Status.INFEASIBLE, -np.inf: Status.UNBOUNDED}
    for kind in KINDS:
        problems = [case(kind, seed, scale=seed % 3) for seed in range(12)]
        fits = [ox.models.qp(**stored(problem.data, np.float32)) for problem in problems]
        for problem, found in zip(problems, fits, strict=True):
            assert found.params.dtype == np.float32
            assert found.status in (Status.STALLED, expected.get(problem.value, Status.CONVERGED))
            assert not found.success or abs(found.value - problem.value) < 1e-3 * problem.terms
        if np.isfinite(problem.value):
            assert sum(found.success for found in fits) >= 10, kind


def test_a_linear_program_has_highs_vertex_and_multipliers():
    data = case("linear", 1).data
    data |= {"lower": np.fmax(data["lower"], -9), "upper": np.fmin(data["upper"], 9)}
    data["q"] = np.random.default_rng(0).normal(size=12)
    rows = {name: data[name] for name in ("A_ub", "b_ub", "A_eq", "b_eq")}
    peer = scipy.optimize.linprog(data["q"], **rows, bounds=np.c_[data["lower"], data["upper"]])
    found = ox.models.qp(**data)
    marginals = -peer.eqlin.marginals, -peer.ineqlin.marginals, peer.lower.marginals
    assert_close((found.params, *ox.multipliers(found)[:3]), (peer.x, *marginals), 1e-9)
    at_bound = peer.lower.marginals > 0
    assert at_bound.any()
    assert_same(found.params[at_bound], data["lower"][at_bound])


def test_no_objective_and_a_solution_at_zero_are_accepted():
    data = case("linear", 2).data
    assert ox.models.qp(**data | {"q": np.zeros(12)}).success
    warm, zeros = ox.models.qp(**data).state, {"q": np.zeros(12), "b_eq": np.zeros(4)}
    data |= zeros | {"P": np.eye(12), "b_ub": np.ones(15), "lower": -np.ones(12)}
    found = ox.models.qp(**data | {"upper": np.ones(12)}, state=warm)
    assert found.success
    assert not found.params.any()


def test_a_window_of_unix_times_that_misses_by_a_second_is_infeasible():
    data = case("definite", 0).data
    data |= {"A_eq": np.eye(4, 12), "b_eq": np.full(4, 1.8e9), "b_ub": np.full(15, np.inf)}
    data |= {"lower": np.full(12, 1.8e9), "upper": np.full(12, np.inf)}
    assert ox.models.qp(**data).success
    data["lower"][0] += 1
    assert ox.models.qp(**data).status == Status.INFEASIBLE


@pytest.mark.parametrize("kind", ["definite", "linear", "infeasible"])
@pytest.mark.parametrize(("cost", "lower"), [(1, 1.8e9), (1e9, 0), (1, 1.8e18), (1e18, 0)])
def test_a_huge_variable_or_cost_excuses_no_error_in_the_others(kind, cost, lower):
    for seed in range(20):
        problem = case(kind, seed, size=11)
        data = problem.data | {"P": np.pad(problem.data["P"], (0, 1))}
        data |= {name: np.pad(data[name], ((0, 0), (0, 1))) for name in ("A_ub", "A_eq")}
        last = {"q": cost, "lower": lower, "upper": np.inf}
        found = ox.models.qp(**data | {name: np.append(data[name], x) for name, x in last.items()})
        if found.status == Status.STALLED:
            assert max(cost, lower) > 2**53  # Float64 cannot hold both scales in one sum.
        elif kind == "infeasible":
            assert found.status == Status.INFEASIBLE
        else:
            x = found.params[:-1]
            value = x @ problem.data["P"] @ x / 2 + problem.data["q"] @ x
            assert found.success
            assert abs(value - problem.value) < 1e-8 * problem.terms


def test_a_fixed_variable_has_a_multiplier_on_the_side_that_holds_it():
    data = case("definite", 0).data
    data |= {"P": np.eye(12), "A_eq": np.zeros((4, 12)), "b_eq": np.zeros(4)}
    data |= {"b_ub": np.full(15, np.inf), "lower": np.full(12, 0.1), "upper": np.full(12, 0.1)}
    found, gradient = ox.models.qp(**data), data["q"] + 0.1
    assert_same(found.params, data["lower"])
    assert_close(ox.multipliers(found)[2:], (gradient.clip(0), (-gradient).clip(0)), 1e-12)


def test_a_warm_start_compiles_nothing_and_ends_as_a_cold_one():
    data = case("definite", 3).data
    first = ox.models.qp(**data)
    for change in ({"q": 1.001 * data["q"]}, {"P": 1.001 * data["P"]}, case("linear", 4).data):
        with compiles(0):
            warm = ox.models.qp(**data | change, state=pickle.loads(pickle.dumps(first.state)))
        cold = ox.models.qp(**data | change)
        assert warm.success
        assert_close(warm.value, cold.value, 1e-11)
        assert len(change) > 1 or warm.num_steps == 1 < cold.num_steps


def test_a_state_does_not_vouch_for_another_matrix():
    data = case("definite", 3).data
    with pytest.raises(ValueError, match=r"not convex.*interior_point"):
        ox.models.qp(**data | {"P": -data["P"]}, state=ox.models.qp(**data).state)


@pytest.mark.slow
def test_a_control_loop_agrees_with_cold_solves_and_with_a_scan():
    data, advance = qp_problems.double_integrators(8)
    first = ox.models.qp(**data)
    b, state, steps, inputs = data["b_eq"].copy(), first.state, [], []
    for _ in range(30):
        warm, cold = (ox.models.qp(**data | {"b_eq": b}, state=s) for s in (state, None))
        assert warm.success
        assert_close(warm.params, cold.params, 1e-9)
        inputs.append(warm.params[36:38])
        b[:4], state = advance(b[:4], inputs[-1]), warm.state
        steps.append((warm.num_steps, cold.num_steps))
    assert np.less(*np.sum(steps, axis=0))

    def step(carry, _):
        plan = ox.models.qp(**data | {"b_eq": jnp.pad(carry[0], (0, 32))}, state=carry[1])
        return (advance(carry[0], plan.params[36:38]), plan.state), plan.params[36:38]

    _, scanned = jax.lax.scan(step, (jnp.float32(data["b_eq"][:4]), first.state), length=30)
    assert_close(scanned, np.array(inputs), 1e-3)


@pytest.mark.slow
def test_a_long_horizon_solves_its_first_order_conditions(optimised_compilation):
    data, _ = qp_problems.double_integrators(1000)
    found = ox.models.qp(**data)
    x, (y, _, lower, upper) = found.params, ox.multipliers(found)
    assert found.success
    assert abs(data["A_eq"] @ x - data["b_eq"]).max() < 1e-12
    assert abs(data["P"] @ x + y @ data["A_eq"] - lower + upper).max() < 1e-9
    assert not (lower * (x - data["lower"])).any()
    assert not (upper * (x - data["upper"])).any()


def test_a_checkpoint_starts_a_solve_also_without_its_workspace(tmp_path):
    data = case("definite", 3).data
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", jax.device_get(ox.models.qp(**data)))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "saved")["state"]
    assert set(state) == {"report", "iterate", "multipliers", "workspace"}  # A stored format.
    for workspace in (state["workspace"], np.zeros(3, np.uint32)):
        assert ox.models.qp(**data, state=state | {"workspace": workspace}).num_steps == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_derivatives_in_all_the_data_match_finite_differences(is_sparse):
    data, random = case("definite", 5).data, np.random.default_rng(0)
    data["q"] = 9 * random.normal(size=12)
    for name, room in {"b_ub": 0.5, "lower": -0.5, "upper": 0.5}.items():
        data[name] += room  # So that the active rows are independent.
    weights = random.normal(size=12)
    indices = {name: np.argwhere(np.ones_like(x)) for name, x in data.items() if x.ndim == 2}

    def outcome(data, is_sparse):
        for name in indices if is_sparse else ():
            data[name] = BCOO((data[name].ravel(), indices[name]), shape=data[name].shape)
        found = ox.models.qp(**data)
        return weights @ found.params + found.value + ox.multipliers(found).ineq.sum()

    gradients = jax.grad(outcome)(stored(data, np.float32), is_sparse)
    for name, value in data.items():
        step = 1e-7 * random.normal(size=value.shape)
        ends = [outcome(data | {name: value + sign * step}, False) for sign in (1, -1)]
        found = np.vdot(gradients[name], step)
        assert abs(found - (ends[0] - ends[1]) / 2) <= 1e-3 * abs(found) + 1e-12, name


@pytest.mark.slow
def test_in_a_batch_bad_data_get_a_status_and_spoil_no_other_gradient():
    def first(P, q):
        found = ox.models.qp(P, q, lower=0)
        return jnp.where(found.success, found.params[0], 0), found.status

    P = jnp.array([[[2, 1], [1, 2]], [[1, 2], [2, 1]], [[2, 1], [0, 2]], [[jnp.nan, 0], [0, 1]]])
    grads, status = jax.vmap(jax.grad(first, 1, has_aux=True), (0, None))(P, -jnp.ones(2))
    failures = [Status.NOT_POSITIVE_DEFINITE, Status.INVALID_INPUT, Status.NONFINITE]
    assert status.tolist() == [Status.CONVERGED, *failures]
    assert_close(grads, np.array([[-2 / 3, 1 / 3], [0, 0], [0, 0], [0, 0]]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"P": np.diag([1.0] * 11 + [-1e-30])}, ValueError, "interior_point"),
        ({"P": np.ones((12, 12)) - 1e-9 * np.eye(12)}, ValueError, "interior_point"),
        ({"P": np.triu(np.ones((12, 12)))}, ValueError, "triangular.*OSQP"),
        ({"P": np.eye(3)}, ValueError, r"P must have shape \(12, 12\)"),
        ({"q": np.r_[np.zeros(11), np.nan]}, ValueError, "q has nan in variable 11"),
        ({"lower": np.full(12, np.inf)}, ValueError, "lower has inf"),
        ({"b_eq": np.full(4, np.inf)}, ValueError, "b_eq has inf in row 0"),
        ({"upper": [None] * 12}, TypeError, "write inf and not None"),
        ({"b_ub": None}, ValueError, "go together"),
        ({"b_ub": np.ones(3)}, ValueError, "A_ub must have shape"),
        ({"state": np.zeros(12)}, TypeError, r"\.state of an earlier qp"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        ox.models.qp(**case("definite", 0).data | change)


def test_a_large_problem_without_structure_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="Pass SciPy sparse matrices"):
        ox.models.qp(None, np.ones(10**6), lower=0)
    monkeypatch.setattr(sparse_ordering, "MAX_MULTIPLICATIONS", 10**4)
    A = scipy.sparse.random_array((200, 200), density=0.05, rng=0)
    with pytest.raises(ValueError, match="augmented_lagrangian"):
        ox.models.qp(None, np.ones(200), A_ub=A, b_ub=np.ones(200))


def test_the_sparse_factor_solves_a_quasi_definite_system_and_fills_no_arrow(x64):
    random, signs = np.random.default_rng(0), np.repeat([1.0, -1.0], [20, 10])
    coupling = random.normal(size=(10, 20)) * (random.random((10, 20)) < 0.2)
    matrix = np.block([[np.eye(20), coupling.T], [coupling, -0.1 * np.eye(10)]])
    rows, columns = np.nonzero(np.tril(matrix))
    pattern, places = sparse_ordering.analyse(30, rows, columns)
    entries = np.bincount(places, matrix[rows, columns], len(pattern.rows))

    @jax.jit
    def solve(pattern, entries, signs):
        factor = sparse_ldl.factorize(pattern, entries, 1e-9 * signs)
        return sparse_ldl.solve(pattern, *factor[:2], signs), factor.has_inertia

    x, has_inertia = solve(pattern, entries, signs)
    assert_close(x, np.linalg.solve(matrix, signs), 1e-12)
    assert has_inertia
    assert not solve(pattern, entries, abs(signs))[1]
    assert len(sparse_ordering.analyse(30, np.arange(30), np.zeros(30, int))[0].rows) == 59
