"""Runs library code in float64 while `jax_enable_x64` is off.

Outside a trace that is one context, and the results are NumPy arrays: JAX's own operations fail on
float64 arrays in that mode. Under a trace the results are rounded to float32. There JAX would
differentiate and lower the code after the context has ended, so it is held in a primitive whose
rules each enter the context again.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun, subjaxprs
from jax.interpreters import ad, batching, mlir

from optax_ext._src.compat import platforms
from optax_ext._src.tracing import capture, jaxprs, staging

_Result = TypeVar("_Result")
_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def is_enabled() -> bool:
    config: Any = jax.config
    return bool(config.jax_enable_x64)


def is_available() -> bool:
    """A TPU only emulates it, and has no factorisations in it."""
    return platforms.current() != "tpu"


def rounds_results(dtype: np.dtype) -> bool:
    """Whether the results of work in `dtype` would be returned in a narrower one."""
    return dtype == np.float64 and not is_enabled() and not capture.is_eager()


def rounding_error(x: Array) -> Array:
    """What rounding to float32 adds to `x`."""
    single = jnp.finfo(jnp.float32)
    return lax.stop_gradient(lax.reduce_precision(x, single.nexp, single.nmant) - x)


def narrows(jaxpr: Any) -> bool:
    """Whether it makes narrower floats of a float64 array. A fit would stall on their noise."""

    def is_narrow(atom: Any) -> bool:
        dtype = atom.aval.dtype
        return jnp.issubdtype(dtype, jnp.floating) and dtype != np.float64

    def is_wide(atom: Any) -> bool:
        return atom.aval.dtype == np.float64 and atom.aval.ndim > 0

    narrowing = (
        any(map(is_wide, equation.invars)) and all(map(is_narrow, equation.outvars))
        for equation in jaxpr.eqns
        if equation.outvars
    )
    return any(narrowing) or any(map(narrows, subjaxprs(jaxpr)))


def draws(jaxpr: Any) -> bool:
    """Whether it draws 64-bit random numbers, which are not the 32-bit ones of the same key."""
    is_drawn = any(
        equation.primitive.name == "random_bits" and equation.params["bit_width"] == 64
        for equation in jaxpr.eqns
    )
    return is_drawn or any(map(draws, subjaxprs(jaxpr)))


def narrowed(tree: Any) -> Any:
    """Casts each 64-bit array to the dtype that JAX uses by default."""
    return jax.tree.map(lambda x: jnp.asarray(x, _NARROWER.get(x.dtype.name, x.dtype)), tree)


def call(function: Callable[..., _Result], /, **arguments: Any) -> _Result:
    """`staging.call`, with `jax_enable_x64` on."""
    if is_enabled():
        return staging.call(function, **arguments)
    if capture.is_eager():
        with jax.enable_x64(True):
            result = staging.call(function, **arguments)
        return jax.tree.map(np.array, result)
    with jax.enable_x64(True):
        jaxpr, structure, inputs = staging.using(_staged_jaxpr, function, arguments)
        # No 64-bit value may be seen outside, so concrete ones cross as pairs of uint32.
        inputs = [x if isinstance(x, jax.core.Tracer) else _host_array(x) for x in inputs]
    wide = tuple(x.dtype.name in _NARROWER for x in inputs)
    operands = [
        np.ascontiguousarray(x[..., None]).view(np.uint32) if is_wide else x
        for x, is_wide in zip(inputs, wide, strict=True)
    ]

    def of_bits(*operands: Array) -> list[Array]:
        return narrowed(jaxpr_as_fun(jaxpr)(*map(_from_bits, operands, wide, jaxpr.in_avals)))

    return structure.unflatten(_bind(jaxpr, "narrowed", of_bits, operands))


def block(function: Callable[[], _Result]) -> _Result:
    """Returns `function()`, traced with `jax_enable_x64` on, inside code that is being staged.

    It may close over tracers. Its results are rounded, unless that setting is on outside too.
    """
    if is_enabled():
        return function()

    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(lambda: narrowed(function()), return_shape=True)()
    traced = [isinstance(constant, jax.core.Tracer) for constant in closed.consts]

    def of_tracers(*operands: Array) -> list[Array]:
        constants = _merge(traced, operands, _where(closed.consts, traced, False))
        return jax.core.eval_jaxpr(closed.jaxpr, constants)

    results = _bind(closed, "block", of_tracers, _where(closed.consts, traced))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _host_array(value: Any) -> Any:
    is_narrow_on_device = isinstance(value, Array) and value.dtype.name not in _NARROWER
    return value if is_narrow_on_device else np.asarray(value)


def _from_bits(operand: Array, is_wide: bool, aval: Any) -> Array:
    if not is_wide:
        return operand
    if aval.dtype != np.complex128:
        return lax.bitcast_convert_type(operand, aval.dtype)
    return operand.view(aval.dtype).reshape(aval.shape)


def _staged_jaxpr(jitted: Any, inputs: tuple[Any, ...]) -> tuple[Any, Any, list[Any]]:
    traced = jitted.trace(*inputs)
    return traced.jaxpr, jax.tree.structure(traced.out_info), jax.tree.leaves(inputs)


def _bind(
    source: Any, how: Hashable, function: Callable[..., Any], operands: Sequence[Any]
) -> list[Array]:
    """Calls `function`, which `how` derives from the jaxpr `source`. It is traced only once."""
    types = tuple(map(jax.typeof, operands))
    with jax.enable_x64(True):
        jaxpr = jaxprs.cached(source, (how, types), lambda: jax.make_jaxpr(function)(*types))
    return _in_float64_p.bind(*operands, jaxpr=jaxpr)


def is_block(equation: Any) -> bool:
    return equation.primitive is _in_float64_p


def rewritten_block(
    equation: Any, how: Hashable, function: Callable[..., Any], operands: Sequence[Any]
) -> list[Array]:
    """Returns the leaves of `function(*operands)`, which stands in for a block's own jaxpr."""
    return _bind(equation.params["jaxpr"], how, function, operands)


def _evaluate(*operands: Any, jaxpr: Any) -> list[Array]:
    reference = weakref.ref(jaxpr)  # A strong one would keep the cache's entry for ever.

    def run(*operands: Array) -> list[Array]:
        return jaxpr_as_fun(reference())(*operands)

    with jax.enable_x64(True):
        return jaxprs.cached(jaxpr, "jitted", lambda: jax.jit(run))(*operands)


def _lower(context: Any, *operands: Any, jaxpr: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> Any:
    axes = tuple(axes)
    results = _bind(jaxpr, ("vmap", axes), jax.vmap(jaxpr_as_fun(jaxpr), axes), operands)
    return results, [0] * len(results)


def _merge(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The inverse of `_where`: `chosen` where the flags are set, and `others` elsewhere."""
    sources = {True: iter(chosen), False: iter(others)}
    return [next(sources[flag]) for flag in flags]


def _where(values: Sequence[Any], flags: Sequence[bool], wanted: bool = True) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag == wanted]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    """The tangent's call repeats the work, so that no float64 residual has to leave the first."""
    moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    inexact = [bool(jnp.issubdtype(aval.dtype, jnp.inexact)) for aval in jaxpr.out_avals]
    count = len(primals)

    def pushforward(*operands: Array) -> list[Array]:
        fixed = _where(operands[:count], moving, False)
        _, linear = jax.linearize(
            lambda *given: jaxpr_as_fun(jaxpr)(*_merge(moving, given, fixed)),
            *_where(operands[:count], moving),
        )
        return _where(linear(*operands[count:]), inexact)

    results = _in_float64_p.bind(*primals, jaxpr=jaxpr)
    changes = _bind(jaxpr, ("jvp", moving), pushforward, [*primals, *_where(tangents, moving)])
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in _where(jaxpr.out_avals, inexact, False)]
    return results, _merge(inexact, changes, zeros)


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Any) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    fixed = _where(operands, linear, False)
    # An unused result, such as an infinite standard error, must not be multiplied by 0.
    used = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
    count = len(fixed)

    def pullback(*operands: Array) -> Any:
        def function(*given: Array) -> list[Array]:
            return _where(jaxpr_as_fun(jaxpr)(*_merge(linear, given, operands[:count])), used)

        return jax.linear_transpose(function, *_where(jaxpr.in_avals, linear))([*operands[count:]])

    given = [*fixed, *_where(cotangents, used)]
    results = _bind(jaxpr, ("transpose", linear, used), pullback, given)
    return _merge(linear, results, [None] * count)


_in_float64_p = Primitive("in_float64")
_in_float64_p.multiple_results = True
# From jax 0.12 on, JAX would otherwise inline a high-level jaxpr itself, outside the context.
_in_float64_p.is_high = lambda *types, jaxpr: False  # type: ignore[method-assign]
_in_float64_p.def_impl(_evaluate)
_in_float64_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_in_float64_p, _lower)
batching.primitive_batchers[_in_float64_p] = _batch
ad.primitive_jvps[_in_float64_p] = _jvp
ad.primitive_transposes[_in_float64_p] = _transpose
