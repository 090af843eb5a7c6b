"""Branches that few runs reach, and that an eager call compiles only once it does.

A segment is first compiled without them. In their place it raises a flag and leaves its loops, and
then it is run again whole. Every call starts so, which keeps a result independent of earlier calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from optax_ext._src.compat.jaxpr_layout import Body
from optax_ext._src.tracing import branches, float64, jaxprs

_NAME = "rare_branch"


def run_if(condition: Array, function: Callable[[Any], Any], operand: Any) -> Any:
    """`branches.run_if`, for a large `function` and a `condition` that seldom holds."""

    def marked(operand: Any) -> Any:
        return function(operand)

    marked.__name__ = _NAME
    return branches.run_if(condition, jax.jit(marked), operand)


def _body(loop: JaxprEqn) -> Body:
    return Body.of(loop.params["body_jaxpr"])


def _is_branch(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "while" and any(
        inner.primitive.name == "jit" and inner.params["name"] == _NAME
        for inner in _body(equation).jaxpr.eqns
    )


def holds_branch(equation: JaxprEqn) -> bool:
    """Returns whether it is a rare branch, or has one that can be left out."""
    if equation.primitive.name == "jit" or float64.is_block(equation):
        inner = Body.of(equation.params["jaxpr"])
    elif equation.primitive.name == "while":
        if equation.params["cond_jaxpr"].out_avals[0].shape:  # Under a `vmap`.
            return False
        inner = _body(equation)
    else:
        return False
    return _is_branch(equation) or jaxprs.cached(
        inner.jaxpr, _NAME, lambda: any(map(holds_branch, inner.jaxpr.eqns))
    )


def without_branches(body: Body, *inputs: Any) -> tuple[list[Any], Array]:
    """Evaluates `body`, and returns whether it reached a rare branch, which voids the results."""
    reached = [jnp.array(False)]

    def visit(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not holds_branch(equation):
            return jaxprs.as_function(equation)(*operands)
        if float64.is_block(equation):
            lean = functools.partial(without_branches, Body.of(equation.params["jaxpr"]))
            *results, has_reached = float64.rewritten_block(equation, _NAME, lean, operands)
        else:
            results, has_reached = _loop(equation, operands)
        reached.append(has_reached)
        return results

    def inlines(equation: JaxprEqn) -> bool:
        return equation.primitive.name == "jit" and holds_branch(equation)

    results = jaxprs.walk(body, inputs, visit, lambda literal: literal.val, inlines)
    return results, functools.reduce(jnp.logical_or, reached)


def _loop(equation: JaxprEqn, operands: list[Any]) -> tuple[list[Any], Array]:
    num_for_cond, num_carried = equation.params["cond_nconsts"], len(equation.outvars)
    test, start = Body.of(equation.params["cond_jaxpr"]), operands[-num_carried:]

    def goes_on(carry: Sequence[Any]) -> Array:
        return jax.core.eval_jaxpr(test.jaxpr, test.consts, *operands[:num_for_cond], *carry)[0]

    if _is_branch(equation):
        return start, goes_on(start)
    fixed = operands[num_for_cond:-num_carried]
    return lax.while_loop(
        lambda state: goes_on(state[0]) & ~state[1],
        lambda state: without_branches(_body(equation), *fixed, *state[0]),
        (start, jnp.array(False)),
    )
