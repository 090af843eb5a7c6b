"""Evaluates a function that was traced in float32 with float64 arithmetic.

Calling the user's function on float64 arguments would not do: it would draw other random numbers,
and a loop's carry could change type. So its program is interpreted. What does not depend on the
arguments is computed once, as it was traced, and the rest with each float32 made a float64.

A `custom_vjp` rule is dropped, so a gradient is taken before its program is widened.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, subjaxprs

from optax_ext._src.compat import xla_cpu
from optax_ext._src.compat.jaxpr_layout import Body
from optax_ext._src.tracing import capture, float64, jaxprs
from optax_ext._src.tracing.jaxprs import Slot, Step, Tape, new_slots

_Result = TypeVar("_Result")
# Of a function's inputs, data and largest intermediate: 256 MB in float64.
MAX_ENTRIES = 2**25
_WIDER: dict[Any, Any] = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}
_STEPWISE = frozenset({"floor", "ceil", "round", "sign"})
# By the `id` of a float32 array, what rounding took from the user's float64 one.
Remainders = Mapping[int, Array]


class Function(NamedTuple):
    """A function, traced for arguments of one type."""

    body: Body
    structure: Any  # Of the result.

    @classmethod
    def of(cls, function: Callable[..., Any], *like: Any) -> "Function":
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*like)
        return cls(Body.of(closed), jax.tree.structure(shapes))

    def __call__(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.body.jaxpr, self.body.consts, *jax.tree.leaves(args))
        return self.structure.unflatten(results)

    def equations(self) -> Iterator[JaxprEqn]:
        pending = [self.body.jaxpr]
        while pending:
            jaxpr = pending.pop()
            yield from jaxpr.eqns
            pending += subjaxprs(jaxpr)

    @property
    def needs_transpose(self) -> bool:
        """Forward mode through a `custom_vjp` leaves an equation that only reverse mode can run."""
        return any(equation.primitive.name == "custom_lin" for equation in self.equations())

    @property
    def max_intermediate(self) -> int:
        return jaxprs.max_entries(self.body.jaxpr)

    @property
    def num_entries(self) -> int:
        inputs = *self.body.jaxpr.constvars, *self.body.jaxpr.invars
        return sum(map(_entries, inputs)) + self.max_intermediate


def _dtype(atom: Any) -> Any:
    return atom.aval.dtype


def _entries(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def remainder(leaf: Any) -> np.ndarray | None:
    """What JAX would round away from a float64 NumPy array, as a second float32 array."""
    if float64.is_enabled() or type(leaf) is not np.ndarray or leaf.dtype != np.float64:
        return None
    if not 1 < leaf.size <= MAX_ENTRIES:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        return np.nan_to_num(leaf - leaf.astype(np.float32), posinf=0, neginf=0).astype(np.float32)


def widen(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _convert(leaf, _WIDER), tree)


def _convert(value: Any, dtypes: Mapping[Any, Any]) -> Any:
    dtype = dtypes.get(jax.typeof(value).dtype)
    return value if dtype is None else lax.convert_element_type(value, dtype)


class Cast(NamedTuple):
    """Takes a pytree to the working precision."""

    is_wide: bool

    def __call__(self, tree: Any) -> Any:
        return widen(tree) if self.is_wide else tree


class _NotWidenable(Exception):
    pass


def in_highest_precision(
    body: Callable[..., _Result],
    functions: Sequence[Function],
    remainders: Remainders,
    *,
    is_narrow: bool,
) -> _Result:
    """Returns `body(cast, *functions)`, with the functions in the working precision.

    That is float64 if the problem `is_narrow` and can be widened: not on a TPU, not if it is large,
    and not if it has a callback. The caller casts the results back.
    """
    is_small = all(function.num_entries <= MAX_ENTRIES for function in functions)
    if is_narrow and is_small and float64.is_available():
        try:
            return float64.block(
                lambda: body(Cast(True), *(_widen_function(each, remainders) for each in functions))
            )
        except _NotWidenable:
            pass
    return body(Cast(False), *functions)


def _widen_function(function: Function, remainders: Remainders) -> Callable[..., Any]:
    def with_digits(constant: Any) -> Any:
        low = remainders.get(id(constant))
        return constant if low is None else widen(constant) + widen(low)

    constants = list(map(with_digits, function.body.consts))
    # Widening inlines every call.
    jit: Any = xla_cpu.outlined if xla_cpu.any_outlined(function.equations()) else jax.jit
    try:
        run = jit(_record_wide(Body(function.body.jaxpr, constants)))
        run.trace(*_wide_types(function.body))
    except (TypeError, ValueError, NotImplementedError) as error:  # A primitive refuses float64.
        raise _NotWidenable from error
    return lambda *args: function.structure.unflatten(run(*jax.tree.leaves(args)))


def _wide_types(body: Body) -> list[Any]:
    types = (var.aval for var in body.jaxpr.invars)
    return [aval.update(dtype=_WIDER.get(aval.dtype, aval.dtype)) for aval in types]


def _record_wide(body: Body) -> Callable[..., list[Any]]:
    """Evaluates now what does not depend on the arguments, and returns the rest as a function."""
    steps: list[Step] = []
    # A function's numbers come in one vector. Widened one by one, each would be a kernel.
    unpacked: dict[int, tuple[Any, Slot]] = {}

    def add_step(equation: JaxprEqn, operands: list[Any]) -> list[Slot]:
        def wide(x: Any) -> Any:
            if id(x) in unpacked:
                return unpacked[id(x)][1]
            return x if isinstance(x, Slot) else widen(x)

        results = new_slots(equation.outvars)
        steps.append(
            Step(functools.partial(_apply_wide, equation), [*map(wide, operands)], results)
        )
        return results

    def record(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if any(isinstance(operand, Slot) for operand in operands):
            return add_step(equation, operands)
        results = _apply_to_data(equation, *operands)
        if equation.primitive.name == "unstack":
            pairs = zip(results, add_step(equation, operands), strict=True)
            unpacked.update((id(result), (result, slot)) for result, slot in pairs)
        return results

    inputs = new_slots(body.jaxpr.invars)
    tape = Tape(inputs, steps, jaxprs.walk(body, inputs, record, _as_array, _is_inlined))
    return lambda *inputs: widen(tape.run(*inputs))


def _as_array(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, _dtype(literal))


def _is_inlined(equation: JaxprEqn) -> bool:
    return equation.primitive.name in jaxprs.CALLS and equation.primitive.name != "custom_jvp_call"


def _apply_to_data(equation: JaxprEqn, *operands: Any) -> list[Any]:
    """Data keep their digits, but comparisons and indices come out as they do in float32."""
    pairs = zip(operands, equation.invars, strict=True)
    has_digits = any(jax.typeof(x).dtype != _dtype(atom) for x, atom in pairs)
    is_smooth = equation.primitive.name not in _STEPWISE and any(
        _dtype(var) in _WIDER for var in equation.outvars
    )
    if has_digits and is_smooth:
        return _apply_wide(equation, *widen(operands))
    return _apply_as_traced(equation, *operands)


def _apply_as_traced(equation: JaxprEqn, *operands: Any) -> list[Any]:
    narrow = [
        _convert(x, _NARROWER) if _dtype(atom) in _WIDER else x
        for x, atom in zip(operands, equation.invars, strict=True)
    ]
    return jaxprs.as_function(equation)(*narrow)


def _apply_wide(equation: JaxprEqn, *operands: Any) -> list[Any]:
    if equation.primitive.name == "custom_jvp_call":
        results = _wide_custom_jvp(equation)(*operands)
    elif equation.primitive.name == "bitcast_convert_type" or not equation.outvars:
        results = _apply_as_traced(equation, *operands)  # A sign bit, or a debugging print.
    else:
        params = {name: _wide_param(value) for name, value in equation.params.items()}
        results = jaxprs.as_function(equation, **params)(*operands)
    for result in results:
        if jnp.issubdtype(result.dtype, jnp.inexact) and result.dtype not in _NARROWER:
            raise TypeError(f"{equation.primitive} returns {result.dtype}.")
    return results


def _wide_custom_jvp(equation: JaxprEqn) -> Callable[..., list[Any]]:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        chosen, rule = capture.trace_derivative(equation, equation.params["num_consts"])
        if isinstance(rule, str):
            raise TypeError(rule)
        results = _record_wide(Body.of(rule[0]))(*primals, *(tangents[i] for i in chosen))
        return results[: len(equation.outvars)], results[len(equation.outvars) :]

    function = jax.custom_jvp(lambda *operands: _record_wide(jaxprs.callee(equation))(*operands))
    function.defjvp(jvp)
    return function


def _wide_param(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        body = Body.of(value)
        wide = jax.make_jaxpr(lambda *inputs: _record_wide(body)(*inputs))(*_wide_types(body))
        if wide.consts:
            raise TypeError("A loop's body holds arrays of its own.")
        return wide if isinstance(value, ClosedJaxpr) else wide.jaxpr
    if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        return getattr(value, "_make", tuple)(map(_wide_param, value))
    return value
