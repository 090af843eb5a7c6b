"""Runs a program in segments, so that programs with a part in common compile that part once.

A certificate takes longer to compile than the method before it, and is the same for every method
on one problem. Segments are compiled side by side, and `rare` branches only when they are
reached. And between segments Python can run on the caller's thread.
Under `jit`, `vmap` or `grad` a program is compiled whole.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from optax_ext._src.compat import host_flag, xla_cpu
from optax_ext._src.compat.jaxpr_layout import Body
from optax_ext._src.tracing import collector, jaxprs, keys, placement, rare
from optax_ext._src.tracing.jaxprs import Slot, Step, Tape, new_slots

_Result = TypeVar("_Result")
_SHARED, _ON_HOST = "shared_segment", "host_segment"
# A segment with results this small, of a problem without loops of the user's, runs in a
# millisecond however it is compiled. It is a certificate of up to 256 parameters.
_MAX_SMALL_RESULTS = 2**9 + 2**4
# Above so many entries in its operands, running a segment twice could cost more than compiling it.
_MAX_LAZY_OPERANDS = 2**20
_shared: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def shared(function: Callable[[], _Result]) -> _Result:
    """Returns `function()`, marked as a segment. The mark has no effect inside a loop."""

    def marked() -> _Result:
        return function()

    marked.__name__ = _SHARED
    return jax.jit(marked)()


def on_host(callback: Callable[..., Any], like: _Result, *args: Any) -> _Result:
    """`jax.pure_callback`, whose arguments all have a `vmap`'s dimensions.

    XLA calls back on a thread of its own, where Ctrl-C does not arrive and JAX may deadlock. So
    where it can, `split` calls it from Python, and runs a `while` loop around it from there too.
    """

    def marked(*args: Any) -> _Result:
        return jax.pure_callback(callback, like, *args, vmap_method="broadcast_all")

    marked.__name__ = _ON_HOST
    return jax.jit(marked)(*args)


def _is_named(equation: JaxprEqn, name: str) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == name


def _is_host_call(equation: JaxprEqn) -> bool:
    """Under a `vmap` it also holds the broadcasts of its arguments, and stays compiled."""
    return _is_named(equation, _ON_HOST) and len(jaxprs.callee(equation).jaxpr.eqns) == 1


def _is_host_loop(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "while" or equation.params["cond_jaxpr"].out_avals[0].shape:
        return False
    return any(map(_is_host_call, Body.of(equation.params["body_jaxpr"]).jaxpr.eqns))


def _is_marked(equation: JaxprEqn) -> bool:
    return _is_named(equation, _SHARED) or _is_host_call(equation) or _is_host_loop(equation)


def _has_mark(body: Body) -> bool:
    return any(_is_marked(equation) or _calls_mark(equation) for equation in body.jaxpr.eqns)


def _calls_mark(equation: JaxprEqn) -> bool:
    is_call = equation.primitive.name in ("jit", "custom_vmap_call") and not _is_marked(equation)
    return is_call and _has_mark(jaxprs.callee(equation))


def _passes_flag(equation: JaxprEqn) -> bool:
    """A segment that returned the flag of `interrupts` would give the next one a dead copy."""
    is_identity = equation.primitive.name == "stop_gradient"
    return is_identity and host_flag.has_flag_type(equation.invars[0].aval)


def _operand_slots(steps: list[Step], outputs: list[Any]) -> list[Slot]:
    operands = [x for step in steps for x in step.operands] + outputs
    return list(dict.fromkeys(x for x in operands if isinstance(x, Slot)))


class _Segment:
    """A compiled jaxpr. With effects it is compiled whole, since they must happen once."""

    def __init__(self, body: Body, options: dict[str, Any] | None = None) -> None:
        self._whole = jax.jit(functools.partial(jax.core.eval_jaxpr, body.jaxpr, body.consts))
        self._types = [var.aval for var in body.jaxpr.invars]
        self._is_lazy = (
            not body.jaxpr.effects
            and sum(aval.size for aval in self._types) <= _MAX_LAZY_OPERANDS
            and any(map(rare.holds_branch, body.jaxpr.eqns))
        )
        lean = functools.partial(rare.without_branches, body)
        self._first = jax.jit(lean, compiler_options=options) if self._is_lazy else self._whole
        self._compiling: threading.Thread | None = None

    def start_compiling(self) -> None:
        """JAX keeps the result for the first call, if its arrays are on the default device."""
        if self._compiling is None:
            lowered = self._first.lower(*self._types)
            self._compiling = threading.Thread(target=_compile, args=[lowered])
            self._compiling.start()

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if self._compiling is not None:
            self._compiling.join()
        if not self._is_lazy:
            return self._whole(*operands)
        results, has_reached = self._first(*operands)
        return self._whole(*operands) if has_reached else results


def _compile(lowered: Any) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The call will raise it again.
        lowered.compile()


def _compiler_options(body: Body) -> dict[str, Any] | None:
    """Returns those for a certificate without loops of the user's, which takes few steps."""
    if sum(var.aval.size for var in body.jaxpr.outvars) > _MAX_SMALL_RESULTS:
        return None
    largest = max(jaxprs.max_entries(body.jaxpr), *(var.aval.size for var in body.jaxpr.invars))
    is_tiny = largest <= xla_cpu.MAX_TINY_ENTRIES
    return xla_cpu.QUICKEST_COMPILATION if is_tiny else xla_cpu.QUICK_COMPILATION


def _shared_function(equation: JaxprEqn, is_light: bool) -> _Segment:
    key, body = keys.key_of(equation.params["jaxpr"], with_rules=False), jaxprs.callee(equation)
    return _shared.setdefault(key, _Segment(body, _compiler_options(body) if is_light else None))


def _host_function(equation: JaxprEqn) -> Callable[..., Any]:
    (call,) = jaxprs.callee(equation).jaxpr.eqns
    callback = call.params["callback"]
    return lambda *operands: callback(*jax.block_until_ready(operands))


def _host_loop(equation: JaxprEqn) -> Callable[..., Any]:
    """Returns a `while` as a Python loop, which consumes the arrays that it carries."""
    params, num_carried = equation.params, len(equation.outvars)
    test, body = Body.of(params["cond_jaxpr"]), Body.of(params["body_jaxpr"])
    cond = jax.jit(functools.partial(jax.core.eval_jaxpr, test.jaxpr, test.consts))
    tape, num_for_cond = _in_segments(body, is_loop=True), params["cond_nconsts"]

    def run(*operands: Any) -> Sequence[Any]:
        carry: Sequence[Any] = operands[-num_carried:]
        while cond(*operands[:num_for_cond], *carry)[0]:
            carry = tape.run(*operands[num_for_cond:-num_carried], *carry)
        return carry

    return run


def _plain_segment(
    steps: list[Step], outputs: list[Any], results: list[Slot], donated: Container[Slot] | None
) -> Step:
    """Returns one compiled step that computes `outputs`, and puts them in `results`.

    `donated` is None outside a loop.
    """
    computed = {slot for step in steps for slot in step.results}
    operands = [slot for slot in _operand_slots(steps, outputs) if slot not in computed]
    tape = Tape(operands, steps, outputs)
    if donated is None:
        traced = jax.make_jaxpr(tape.run)(*(slot.aval for slot in operands))
        return Step(_Segment(Body.of(traced)), operands, results)
    numbers = [number for number, slot in enumerate(operands) if slot in donated]
    return Step(jax.jit(tape.run, donate_argnums=numbers), operands, results)


def _in_segments(body: Body, *, is_loop: bool = False, is_light: bool = False) -> Tape:
    marked: list[Step] = []
    groups: list[list[Step]] = [[]]  # The steps before, between and after those.

    def record(equation: JaxprEqn, operands: list[Any]) -> list[Slot]:
        if _passes_flag(equation):
            return operands
        results = new_slots(equation.outvars)
        if _is_named(equation, _SHARED):
            function: Callable[..., Any] = _shared_function(equation, is_light)
        elif _is_host_call(equation):
            function = _host_function(equation)
        elif _is_host_loop(equation):
            function, carry = _host_loop(equation), new_slots(results)
            # The segment before returns the start, so that the loop has arrays of its own.
            groups[-1].append(Step(lambda *start: start, operands[-len(carry) :], carry))
            operands = operands[: -len(carry)] + carry
        else:
            groups[-1].append(Step(jaxprs.as_function(equation), operands, results))
            return results
        marked.append(Step(function, operands, results))
        groups.append([])
        return results

    arguments = new_slots(body.jaxpr.invars)
    outputs = jaxprs.walk(body, arguments, record, lambda literal: literal.val, _calls_mark)
    # Each part of a loop's carry, and what replaces it.
    successors = dict(zip(arguments[-len(outputs) :], outputs, strict=True)) if is_loop else {}
    segments: list[Step] = []
    if (last := groups.pop()) or not is_loop:
        # The last segment returns every output, so that each is a new JAX array.
        results = new_slots(body.jaxpr.outvars)
        segments.append(_plain_segment(last, outputs, results, () if is_loop else None))
        outputs = results
    for group in reversed(groups):
        segments.insert(0, marked.pop())
        needed = set(_operand_slots(segments, outputs))
        live = [slot for step in group for slot in step.results if slot in needed]
        # Or each iteration would copy the optimizer's state and the history.
        donated = {
            old for old, new in successors.items() if any(new is slot for slot in live)
        } - needed
        segments.insert(0, _plain_segment(group, live, live, donated if is_loop else None))
    return Tape(arguments, segments, outputs)


@collector.paused()
def split(
    jitted: Any, inputs: tuple[Any, ...], is_light: bool = False
) -> Callable[..., Any] | None:
    """Returns `jitted` for concrete arguments like `inputs`, or None if it has no segments.

    `is_light` says that the user's functions have no loops.
    """
    traced = jitted.trace(*inputs)
    body, structure = Body.of(traced.jaxpr), jax.tree.structure(traced.out_info)
    if not _has_mark(body):
        return None
    tape = _in_segments(body, is_light=is_light)
    if not placement.is_placed(inputs):
        for step in tape.steps:
            if isinstance(step.function, _Segment):
                step.function.start_compiling()
    return lambda *inputs: jax.tree.unflatten(structure, tape.run(*jax.tree.leaves(inputs)))
