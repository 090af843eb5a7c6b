"""Degenerate, badly scaled, infeasible and unbounded problems in two variables.

A solver takes seconds to compile, so all are branches of one problem, whose spare rows are `0 = 0`
and `-1 ≤ 0`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import inf, log, nan

import optax_ext as ox

pytestmark = pytest.mark.usefixtures("quick_compilation")
INFEASIBLE, UNBOUNDED = ox.Status.INFEASIBLE, ox.Status.UNBOUNDED


class Case(NamedTuple):
    fun: Callable
    start: tuple
    expected: tuple | ox.Status
    eq: Callable = lambda x, y: []
    ineq: Callable = lambda x, y: []
    lower: tuple = (-inf, -inf)
    upper: tuple = (inf, inf)


def square(x, y):
    return x * x + y * y


CASES = {
    "contradictory inequalities": Case(
        square, (0, 0), INFEASIBLE, ineq=lambda x, y: [3 - x - y, x + y - 1]
    ),
    "contradictory equalities": Case(square, (5, 0), INFEASIBLE, lambda x, y: [x - 1, x - 2]),
    "an empty circle": Case(square, (1, 2), INFEASIBLE, lambda x, y: [square(x, y) + 1]),
    "a line beside the box": Case(
        square, (0, 0), INFEASIBLE, lambda x, y: [x + y - 3], lower=(0, 0), upper=(1, 1)
    ),
    "infeasible, with no lowest value": Case(
        lambda x, y: y, (0, 0), INFEASIBLE, ineq=lambda x, y: [1 - x, x + 1]
    ),
    "a ray": Case(lambda x, y: -x - y, (1, 0), UNBOUNDED, lambda x, y: [x - y], lower=(0, 0)),
    "a half plane": Case(lambda x, y: -square(x, y), (1, 2), UNBOUNDED, ineq=lambda x, y: [-x]),
    "the same equality twice": Case(square, (3, 0), (1, 1), lambda x, y: [x + y - 2] * 2),
    "more equalities than variables": Case(
        square, (0, 0), (2, 1), lambda x, y: [x + y - 3, x - y - 1, x * y - 2]
    ),
    "an equality as two inequalities": Case(
        square, (3, 0), (1, 1), ineq=lambda x, y: [x + y - 2, 2 - x - y]
    ),
    "a zero Jacobian at the start": Case(
        lambda x, y: x + y, (0, 0), (-1, -1), lambda x, y: [square(x, y) - 2]
    ),
    "a fixed variable": Case(
        square, (0, 0), (2, 1), lambda x, y: [x + y - 3], lower=(2, -inf), upper=(2, inf)
    ),
    "all variables fixed": Case(square, (0, 0), (2, 1), lower=(2, 1), upper=(2, 1)),
    "a start outside the bounds": Case(
        lambda x, y: x - log(x) + y - log(y) / 2, (-5, 90), (1, 0.5), lower=(0.1, 0.1), upper=(9, 9)
    ),
    "a start at the free minimum": Case(square, (0, 0), (1, 1), ineq=lambda x, y: [2 - x - y]),
    "a slack inequality": Case(square, (4, 4), (0, 0), ineq=lambda x, y: [x + y - 1]),
    "no objective": Case(lambda x, y: 0 * x, (3, 1), (2, 1), lambda x, y: [x * x - 4, y - 1]),
    "a tiny objective": Case(
        lambda x, y: 1e-12 * square(x, y), (3, 0), (1, 1), lambda x, y: [x + y - 2]
    ),
    "a huge objective": Case(
        lambda x, y: 1e10 * square(x, y), (3, 0), (1, 1), lambda x, y: [x + y - 2]
    ),
    "a tiny constraint": Case(square, (0, 0), (1, 1), ineq=lambda x, y: [1e-10 * (2 - x - y)]),
    "a huge constraint": Case(square, (0, 0), (1, 1), ineq=lambda x, y: [1e8 * (2 - x - y)]),
    "a vertex": Case(
        lambda x, y: -x - y,
        (0, 0),
        (1.6, 1.2),
        ineq=lambda x, y: [x + 2 * y - 4, 3 * x + y - 6],
        lower=(0, 0),
    ),
    "concave outside the constraint": Case(
        lambda x, y: -50 * x**4 + y * y, (0.5, 1), (1, 0), ineq=lambda x, y: [x * x - 1]
    ),
    "the Maratos effect": Case(
        lambda x, y: 2 * (square(x, y) - 1) - x, (0.8, 0.6), (1, 0), lambda x, y: [square(x, y) - 1]
    ),
    "a trial outside the domain": Case(
        lambda x, y: x - log(x) / 100 + y * y, (0.9, 0), (0.01, 1), lambda x, y: [y - 1]
    ),
    "one huge cost": Case(
        lambda x, y: 1e6 * x + (y - 3) ** 4 + y, (1, 0), (0, 3 - 0.25 ** (1 / 3)), lower=(0, 0)
    ),
    "variables of unlike sizes": Case(
        lambda x, y: square(x / 1e3, y * 1e3),
        (0, 0),
        (1e3, 1e-3),
        lambda x, y: [x / 1e3 + y * 1e3 - 2],
    ),
    "NaN in the objective": Case(lambda x, y: nan * x, (1, 2), ox.Status.NONFINITE),
    "NaN in a constraint": Case(square, (1, 2), ox.Status.NONFINITE, ineq=lambda x, y: [nan * x]),
    "crossed bounds": Case(square, (0, 0), ox.Status.INVALID_INPUT, lower=(1, 0), upper=(0, 1)),
    "a NaN bound": Case(square, (0, 0), ox.Status.INVALID_INPUT, lower=(nan, 0)),
}
SPECIAL = {
    "a start on a bound": Case(lambda x, y: x + 0 * y, (0, 1), (0, 1), lower=(0, 0), upper=(2, 2)),
    "a start at the maximum": Case(
        lambda x, y: -x * x + y * y, (0, 0), (1, 0), ineq=lambda x, y: [x * x - 1]
    ),
    # No multipliers exist at (1, 0).
    "a cusp": Case(
        lambda x, y: (x - 2) ** 2 + y * y,
        (0, 0),
        (1, 0),
        ineq=lambda x, y: [y - (1 - x) ** 3],
        lower=(0, 0),
    ),
    "a small solution": Case(
        lambda x, y: x + 2 * y, (1, 1), (1e-5, 0), lambda x, y: [x + y - 1e-5], lower=(0, 0)
    ),
    "padding": Case(square, (3, 0), (1, 1), ineq=lambda x, y: [2 - x - y, 0 * x]),
    "a logarithm at its bound": Case(lambda x, y: log(x) + y * y, (1, 1), UNBOUNDED, lower=(0, 0)),
}
ALL = CASES | SPECIAL


def switched(field, spare):
    def branch(case, point):
        found = getattr(case, field)(*point)
        return jnp.array(found if spare is None else [*found, *[spare] * 3][:3], point.dtype)

    branches = [functools.partial(branch, case) for case in ALL.values()]
    return lambda point, index: lax.switch(index, branches, point)


@functools.partial(jax.jit, static_argnums=0)
def compiled(method, index, start, lower, upper):
    rows = {"eq": switched("eq", 0.0), "ineq": switched("ineq", -1.0)}
    optimizer = getattr(ox, method)(**rows, lower=lower, upper=upper)
    return ox.minimize(switched("fun", None), start, optimizer, args=(index,))


@pytest.fixture(params=["interior_point", "augmented_lagrangian"])
def method(request):
    return request.param


@pytest.fixture
def solve(method, dtype):
    def solve(name):
        case = ALL[name]
        arrays = (np.array(own, dtype) for own in (case.start, case.lower, case.upper))
        return compiled(method, np.int32(list(ALL).index(name)), *arrays)

    return solve


def test_ends_with_the_right_status_at_the_right_point(solve, dtype, method, subtests):
    for name, case in CASES.items():
        with subtests.test(name):
            found = solve(name)
            assert found.num_steps < 200
            if isinstance(case.expected, ox.Status):
                assert ox.Status(int(found.status)) == case.expected
            else:
                assert ox.Status(int(found.status)) == ox.Status.CONVERGED
                most = 1e-3 if dtype == "float32" else 1e-6
                np.testing.assert_allclose(found.params, case.expected, most, most)

    assert solve("contradictory inequalities").params.sum() == pytest.approx(2, abs=0.2)
    assert "INFEASIBLE: " in repr(solve("contradictory inequalities"))
    assert solve("NaN in the objective").params.tolist() == [1, 2]
    assert solve("a fixed variable").params[0] == 2

    found = solve("a start on a bound")
    assert found.success
    np.testing.assert_allclose(found.params, (0, 1), atol=1e-6 if dtype == "float32" else 1e-10)

    found = solve("a small solution")
    assert found.success
    np.testing.assert_allclose(found.params * 1e5, (1, 0), atol=1e-2)
    np.testing.assert_allclose(ox.multipliers(solve("padding")).ineq, (2, 0, 0), 1e-3)

    found = solve("a cusp")
    assert not found.success or abs(found.value - 1) < (0.1 if dtype == "float32" else 0.01)
    assert not solve("a logarithm at its bound").success
    if method == "interior_point":
        np.testing.assert_allclose(abs(solve("a start at the maximum").params), (1, 0), atol=1e-3)
