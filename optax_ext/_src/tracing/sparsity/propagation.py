"""Follows the dependence through a jaxpr, with its calls, branches and loops."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from optax_ext._src.compat.jaxpr_layout import Body, scan_counts
from optax_ext._src.tracing import jaxprs
from optax_ext._src.tracing.sparsity import rules
from optax_ext._src.tracing.sparsity.index_sets import IndexSets
from optax_ext._src.tracing.sparsity.rules import Site, shape_of
from optax_ext._src.tracing.sparsity.values import Known, Value, depends, sets_of

# Our own. An index that takes more operations in a row counts as unknown: reading it recurses.
MAX_KNOWN_DEPTH = 100


class _DiffersByIteration(Exception):
    """A rule has read the counter of a loop that was being followed once for all iterations."""


def pattern(body: Body, inputs: Sequence[Value], seeded: Sequence[int]) -> tuple[Any, Any]:
    """Returns the rows and columns of the map from the inputs numbered `seeded` to the outputs.

    Each side counts the elements of its arrays, one array after another.
    """
    return _pattern(body, inputs, seeded)[:2]


def _pattern(body: Body, inputs: Sequence[Value], seeded: Sequence[int]) -> tuple[Any, Any, Any]:
    """Also returns which outputs may depend on those inputs."""
    inputs, count = list(inputs), 0
    for number in seeded:
        shape = shape_of(body.jaxpr.invars[number])
        inputs[number] = (count + 1 + np.arange(math.prod(shape), dtype=np.int32)).reshape(shape)
        count += math.prod(shape)
    table = IndexSets(count)
    outputs = _follow(table, body, inputs)
    rows, columns = table.members(_flat(outputs, body.jaxpr.outvars))
    return rows, columns, list(map(depends, outputs))


def _flat(values: Sequence[Value], atoms: Sequence[Any]) -> np.ndarray:
    return np.concatenate(list(map(sets_of, values, map(shape_of, atoms))), axis=None)


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact))


def _follow(table: IndexSets, body: Body, inputs: Sequence[Value]) -> list[Value]:
    def visit(equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        if name in jaxprs.CALLS:
            return _follow(table, jaxprs.callee(equation), operands)
        if not any(map(depends, operands)):
            return _evaluated(equation, operands)
        rule = _NESTED.get(name) or rules.RULES.get(name, rules.everything)
        found = rule(Site(table, equation, operands))
        results = zip(found if isinstance(found, list) else [found], equation.outvars, strict=True)
        return [
            np.asarray(sets) if sets is not None and _is_inexact(var) else None
            for sets, var in results
        ]

    consts = [x if isinstance(x, Known | None) else Known.of(x, True) for x in body.consts]
    known = Body(body.jaxpr, consts)
    return jaxprs.walk(known, inputs, visit, _literal)


def _literal(atom: Any) -> Known:
    return Known.of(np.asarray(atom.val, atom.aval.dtype))


def _evaluated(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    known = [operand for operand in operands if isinstance(operand, Known)]
    depth = 1 + max((operand.depth for operand in known), default=0)
    if equation.effects or depth > MAX_KNOWN_DEPTH:
        return [None] * len(equation.outvars)
    if len(known) < len(operands):
        is_scan = equation.primitive.name == "scan"
        return _counters(equation, operands) if is_scan else [None] * len(equation.outvars)

    @functools.cache
    def results() -> list[Any]:
        return jaxprs.as_function(equation)(*(operand.value for operand in known))

    is_data = any(operand.is_data for operand in known)
    return [
        Known(functools.partial(lambda number: results()[number], number), is_data, depth)
        for number in range(len(equation.outvars))
    ]


def _counters(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Returns those results of a scan that are known, as are the indices that it saves."""
    body, (num_fixed, num_carried) = Body.of(equation.params["jaxpr"]), scan_counts(equation)
    while True:
        results = _follow(IndexSets(0), body, operands)
        lost = [n for n in range(num_carried) if results[n] is None and operands[num_fixed + n]]
        if not lost:
            break
        operands = [None if n - num_fixed in lost else x for n, x in enumerate(operands)]

    def compute(number: int) -> Any:
        """`jit` drops all that this result does not need, which includes the zeros."""
        types: list[Any] = [var.aval for var in equation.invars]
        values = [
            operand.value if isinstance(operand, Known) else np.zeros(aval.shape, aval.dtype)
            for operand, aval in zip(operands, types, strict=True)
        ]
        return jax.jit(lambda *values: jaxprs.as_function(equation)(*values)[number])(*values)

    return [
        Known(functools.partial(compute, number), is_data=True) if result else None
        for number, result in enumerate(results)
    ]


def _cond(site: Site) -> list[Value]:
    def merged(first: Value, second: Value) -> Value:
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
            return site.table.union(first, second)
        return next(filter(depends, (first, second)), None)

    results: list[Value] = [None] * len(site.equation.outvars)
    for branch in site.params["branches"]:
        found = _follow(site.table, Body.of(branch), site.operands[1:])
        results = list(map(merged, results, found))
    return results


def _linear_solve(site: Site) -> list[Any]:
    lengths = site.params["const_lengths"]
    num_consts, first = sum(lengths), lengths.matvec + lengths.vecmat
    if any(map(depends, site.operands[:num_consts])):
        return rules.everything(site)
    operands = site.operands[first : first + lengths.solve] + site.operands[num_consts:]
    return _only_sets(_follow(site.table, Body.of(site.params["jaxprs"].solve), operands))


def _only_sets(values: Sequence[Value]) -> list[Value]:
    return [value if depends(value) else None for value in values]


def _scan(site: Site) -> list[Value]:
    body, length = Body.of(site.params["jaxpr"]), site.params["length"]
    num_fixed, num_carried = scan_counts(site.equation)
    fixed, carry = site.operands[:num_fixed], site.operands[num_fixed:][:num_carried]
    scanned, outvars = site.operands[num_fixed + num_carried :], body.jaxpr.outvars
    try:
        step = _same_at_each_iteration(site, body, num_fixed, num_carried)
    except _DiffersByIteration:
        step = functools.partial(_follow, site.table, body)

    def entry(value: Value, index: int) -> Value:
        if isinstance(value, Known):
            return Known(lambda: value.value[index], value.is_data, value.depth)
        return None if value is None else value[index, ...]

    def carried(value: Value, var: Any) -> Value:
        """A counter is computed now, or reading it would recurse through all iterations."""
        if not isinstance(value, Known):
            return value
        return None if _is_inexact(var) else Known.of(value.value, value.is_data)

    stacks = [np.zeros((length, *shape_of(var)), np.int32) for var in outvars[num_carried:]]
    for index in range(length)[:: -1 if site.params["reverse"] else 1]:
        results = step([*fixed, *carry, *(entry(value, index) for value in scanned)])
        carry = list(map(carried, results[:num_carried], outvars))
        for stack, result in zip(stacks, results[num_carried:], strict=True):
            if depends(result):
                stack[index] = result
    return _only_sets([*carry, *(stack if stack.any() else None for stack in stacks)])


def _same_at_each_iteration(site: Site, body: Body, num_fixed: int, num_carried: int) -> Any:
    """Returns the body as a function that applies its own pattern, which is found once."""

    def differs() -> Any:
        raise _DiffersByIteration

    invars, outvars = body.jaxpr.invars, body.jaxpr.outvars
    inputs = site.operands[:num_fixed] + [
        Known(differs, value.is_data) if isinstance(value, Known) and not _is_inexact(var) else None
        for value, var in zip(site.operands[num_fixed:], invars[num_fixed:], strict=True)
    ]
    seeded: list[int] = []
    reached = {number for number, operand in enumerate(site.operands) if depends(operand)}
    while len(reached) > len(seeded):  # The dependence may spread from one carry to another.
        seeded = sorted(reached)
        rows, columns, is_reached = _pattern(body, inputs, seeded)
        reached |= {num_fixed + number for number in range(num_carried) if is_reached[number]}
    shapes = list(map(shape_of, outvars))
    ends = np.cumsum(list(map(math.prod, shapes)))

    def step(operands: list[Value]) -> list[Value]:
        sets = _flat([operands[number] for number in seeded], [invars[number] for number in seeded])
        parts = np.split(site.table.grouped(rows, sets[columns], ends[-1]), ends[:-1])
        return [
            part.reshape(shape) if is_set else None
            for part, shape, is_set in zip(parts, shapes, is_reached, strict=True)
        ]

    return step


_NESTED: dict[str, Any] = {"cond": _cond, "custom_linear_solve": _linear_solve, "scan": _scan}
