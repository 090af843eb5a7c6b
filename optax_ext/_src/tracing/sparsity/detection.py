"""Finds a pattern for staged code, from the values that the call's inputs have on the host."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_ext._src.compat.jaxpr_layout import Body
from optax_ext._src.tracing import keys, staging
from optax_ext._src.tracing.sparsity import propagation
from optax_ext._src.tracing.sparsity.index_sets import TooDense
from optax_ext._src.tracing.sparsity.values import Known, Value
from optax_ext._src.tracing.widening import Function

Entries: TypeAlias = tuple[np.ndarray, np.ndarray]  # Rows and columns.


def from_pattern(function: Function, prepare: Callable[..., Any], *options: Any) -> Any:
    """Returns `prepare(entries, *options)`, a pytree that is computed on the host.

    `entries` are those of `function` as a linear map of its first argument, or None if they are too
    many. The options are hashable, and with the types they must tell the functions of a call apart.
    """
    jaxpr = function.body.jaxpr
    types = tuple(var.aval for var in (*jaxpr.invars, *jaxpr.outvars))
    analysis = _Analysis(jaxpr, lambda entries: prepare(entries, *options))
    return staging.derived(keys.Keyed((prepare, options, types), analysis), function.body.consts)


class _Analysis:
    """It is repeated only if a constant that it read has changed, such as an array of indices."""

    def __init__(self, jaxpr: Any, prepare: Callable[[Entries | None], Any]) -> None:
        self._jaxpr, self._prepare = jaxpr, prepare
        # By which constants were traced: those that were read, and the result.
        self._last: dict[tuple[bool, ...], tuple[dict[int, np.ndarray], Any]] = {}

    def __call__(self, constants: Sequence[Any]) -> Any:
        is_traced = tuple(constant is None for constant in constants)
        read, result = self._last.get(is_traced, (None, None))
        if read is None or not all(np.array_equal(read[n], constants[n]) for n in read):
            read, result = self._last[is_traced] = self._analyse(constants)
        return result

    def _analyse(self, constants: Sequence[Any]) -> tuple[dict[int, np.ndarray], Any]:
        read: dict[int, np.ndarray] = {}

        def as_value(number: int, var: Any) -> Value:
            if constants[number] is None or not isinstance(dtype := var.aval.dtype, np.dtype):
                return None
            is_data = var.aval.size > 1 or dtype.kind not in "iu"
            return Known(
                lambda: read.setdefault(number, np.array(constants[number])).astype(dtype), is_data
            )

        body = Body(self._jaxpr, [as_value(*pair) for pair in enumerate(self._jaxpr.constvars)])
        with jax.core.eval_context():
            try:
                entries = propagation.pattern(body, [None] * len(self._jaxpr.invars), [0])
            except TooDense:
                entries = None
            return read, self._prepare(entries)
