"""Walks over a jaxpr's equations, and records them to run later."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, subjaxprs

from optax_ext._src.compat.jaxpr_layout import Body

# The primitives whose value is that of a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_derived: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def cached(jaxpr: Any, key: Hashable, derive: Callable[[], Any]) -> Any:
    """Returns `derive()`, which is kept while `jaxpr` lives, and so must not refer to it."""
    known = _derived.setdefault(jaxpr, {})
    if key not in known:
        known[key] = derive()
    return known[key]


def callee(equation: JaxprEqn) -> Body:
    return Body.of(equation.params[CALLS[equation.primitive.name]])


def max_entries(jaxpr: Any) -> int:
    """Returns the size of the largest array that it computes."""
    shapes = (getattr(var.aval, "shape", ()) for eqn in jaxpr.eqns for var in eqn.outvars)
    return max([1, *map(math.prod, shapes), *map(max_entries, subjaxprs(jaxpr))])


def as_function(equation: JaxprEqn, **changes: Any) -> Callable[..., list[Any]]:
    """Returns what an equation does with its operands. It does not keep the equation alive."""
    primitive, params, context = equation.primitive, equation.params | changes, equation.ctx

    def bind(*operands: Any, **changes: Any) -> list[Any]:
        with context.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(params | changes))
        return list(results) if primitive.multiple_results else [results]

    return bind


def walk(
    body: Body,
    inputs: Sequence[Any],
    visit: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    read_literal: Callable[[Literal], Any],
    inlines: Callable[[JaxprEqn], bool] = lambda equation: False,
) -> list[Any]:
    """Evaluates `body`, with `visit(equation, operands)` for each equation that is not inlined."""
    variables = *body.jaxpr.constvars, *body.jaxpr.invars
    known = dict(zip(variables, (*body.consts, *inputs), strict=True))

    def read(atom: Any) -> Any:
        return read_literal(atom) if isinstance(atom, Literal) else known[atom]

    for equation in body.jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if inlines(equation):
            results: Sequence[Any] = walk(callee(equation), operands, visit, read_literal, inlines)
        else:
            results = visit(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, body.jaxpr.outvars))


class Slot:
    """Stands for a tape's input or a step's result. Any other operand is a constant."""

    def __init__(self, aval: Any) -> None:
        self.aval = aval


def new_slots(like: Sequence[Any]) -> list[Slot]:
    """Returns one for each variable or slot."""
    return [Slot(each.aval) for each in like]


class Step(NamedTuple):
    function: Callable[..., Sequence[Any]]
    operands: list[Any]
    results: list[Slot]


class Tape(NamedTuple):
    inputs: list[Slot]
    steps: list[Step]
    outputs: list[Any]

    def run(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))

        def read(operands: list[Any]) -> list[Any]:
            return [values[x] if isinstance(x, Slot) else x for x in operands]

        for function, operands, results in self.steps:
            values.update(zip(results, function(*read(operands)), strict=True))
        return read(self.outputs)
