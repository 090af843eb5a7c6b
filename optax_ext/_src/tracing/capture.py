"""Traces a function, and parts what it computes from the values that it closed over."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, get_opaque_trace_state

from optax_ext._src.compat.jaxpr_layout import Body, scan_counts
from optax_ext._src.compat.matmul import HIGHEST, highest_precision
from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.tracing import callbacks, collector, jaxprs, keys, outlining, program
from optax_ext._src.tracing.keys import Keyed
from optax_ext._src.tracing.program import Block, Operand, Operation, Program, Rule

# How many derivatives of a custom rule are traced if each brings in a new rule. The Hessian of a
# solution by Newton's method needs three.
MAX_DERIVATIVE_ORDER = 4
# XLA turns these powers into products and roots, so such an exponent stays in the program.
_FAST_EXPONENTS = (-1, -0.5, 0.5, 1, 2, 3)
_JAX = os.path.join(jax.__path__[0], "_src", "")
# A `jit` that is defined in these folders holds no number of the user's.
_LIBRARIES = _JAX, os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# Unlike `defjvps` and `custom_root`, a rule that is defined here calls no function of the user's.
_JAX_FUNCTIONS = tuple(
    _JAX + part for part in ("nn", "numpy", "scipy", os.path.join("lax", "other"))
)


def is_eager() -> bool:
    """Whether no `jit`, `vmap` or `grad` is tracing."""
    with jax.core.eval_context():
        outermost = get_opaque_trace_state()
    return bool(get_opaque_trace_state() == outermost)


@pytree_node
@dataclasses.dataclass(eq=False)
class Traced:
    """A function for arguments of one type. It is a pytree whose leaves are its constants."""

    static: tuple[Program, Any, tuple[bool, ...]] = dataclasses.field(metadata={"static": True})
    constants: list[Any]
    # Whoever runs it must keep these alive.
    callbacks: Sequence[Any] = dataclasses.field(default=(), metadata={"transient": True})

    @property
    def has_loop(self) -> bool:
        return self.static[0].has_loop

    def equals(self, other: "Traced") -> bool:
        return self.static == other.static and all(map(_equal, self.constants, other.constants))

    def __call__(self, *args: Any) -> Any:
        code, structure, weak_types = self.static
        results = code.run(tuple(self.constants), *jax.tree.leaves(args))
        return structure.unflatten(map(_with_weak_type, results, weak_types))


def _with_weak_type(value: Any, weak_type: bool) -> Any:
    """A Python number loses its weak type when it becomes a constant."""
    if jax.typeof(value).weak_type == weak_type:
        return value
    convert = lax.convert_element_type_p
    return convert.bind(value, new_dtype=value.dtype, weak_type=weak_type, sharding=None)


@collector.paused()
def trace(
    function: Callable[..., Any], *args: Any, runs_now: bool = False, axes: Any = None
) -> Traced:
    """Traces `function(*args)` with the values that its closures, globals and attributes have now.

    With `runs_now`, the caller runs the result to its end while it keeps the `callbacks`.
    `axes` are the names and sizes of a `shard_map` that it will run in.
    """
    # JAX caches traces by the function's identity, so it gets a new one.
    closed, shapes = jax.make_jaxpr(functools.partial(function), axis_env=axes, return_shape=True)(
        *args
    )
    inner, constants = _jaxpr_program(closed, runs_now)
    registered = [x for x in constants if isinstance(x, callbacks.Registered)]
    packed = _pack([getattr(x, "token", x) for x in constants])
    is_outlined = runs_now and outlining.pays(closed.jaxpr, inner.num_operations)
    outer = Program.of(Operation(program.call_packed, (inner, tuple(packed), is_outlined)))
    weak_types = tuple(aval.weak_type for aval in closed.out_avals)
    static = outer, jax.tree.structure(shapes), weak_types
    return Traced(static, list(map(_copy, packed.values())), registered)


def _pack(values: list[Any]) -> dict[int | tuple[int, ...], Any]:
    """The scalars of each dtype become one vector, since thousands of arguments would be slow."""
    packed: dict[int | tuple[int, ...], Any] = {}
    scalars: dict[np.dtype, list[int]] = {}
    for number, value in enumerate(values):
        if isinstance(value, jax.Array | callbacks.Registered) or value.ndim:
            packed[number] = value
        else:
            scalars.setdefault(value.dtype, []).append(number)
    for dtype, numbers in scalars.items():
        packed[tuple(numbers)] = np.array([values[number] for number in numbers], dtype)
    return packed


def _copy(constant: Any) -> Any:
    """As in `intake`. JAX also reuses a NumPy array's cast for as long as anything holds that."""
    if isinstance(constant, jax.Array):
        return constant
    if jax.dtypes.canonicalize_dtype(constant.dtype) == constant.dtype:
        return np.array(constant)
    with jax.enable_x64(True):  # It was made in such a context, and would be rounded outside.
        return jnp.asarray(np.array(constant))


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, callbacks.Registered):
        return True  # Each trace of a rule makes its callbacks anew.
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    return np.shape(a) == np.shape(b) and keys.key_of(np.asarray(a)) == keys.key_of(np.asarray(b))


class _Capture:
    """Collects the constants and the custom rules of one program."""

    def __init__(self, runs_now: bool, *, outline: bool = False) -> None:
        self.runs_now = runs_now
        self.outline = outline  # Whether to leave out the rules of the functions that are called.
        self.constants: list[Any] = []
        self.rules: list[Any] = []
        # By number, those whose derivatives are being read: each one's outline, and its constants.
        self.open_rules: dict[int, tuple[Rule, list[Any]]] = {}

    def _add(self, *values: Any) -> range:
        """Returns the numbers of these new constants."""
        self.constants += values
        return range(len(self.constants) - len(values), len(self.constants))

    def _hoist(self, value: Any, aval: Any) -> Operand:
        array = value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        return ~self._add(array).start

    def _operand(self, atom: Any, stays: bool = False) -> Operand:
        if not isinstance(atom, Literal):
            return atom
        if stays or not _is_number(atom.aval):
            return Keyed((atom.aval, keys.key_of(atom.val)), atom.val)
        return self._hoist(atom.val, atom.aval)

    def block(self, closed: Any) -> Block:
        body, numbers, equations = Body.of(closed), itertools.count(), []

        def record(equation: JaxprEqn, atoms: list[Any]) -> list[int]:
            operation = self._operation(equation)
            operands = (self._operand(atom, _is_fast_exponent(equation, atom)) for atom in atoms)
            equations.append((operation, tuple(operands)))
            return [next(numbers) for _ in equation.outvars]

        pairs = zip(body.consts, body.jaxpr.constvars, strict=True)
        hoisted = Body(body.jaxpr, [self._hoist(value, var.aval) for value, var in pairs])
        inputs = [next(numbers) for _ in body.jaxpr.invars]
        outputs = jaxprs.walk(hoisted, inputs, record, lambda literal: literal)
        return Block(tuple(equations), tuple(map(self._operand, outputs)))

    def _operation(self, equation: JaxprEqn) -> Operation | Block:
        name, params = equation.primitive.name, equation.params
        if name == "jit" and _is_users_jit(equation):
            return self._jit(params["jaxpr"])
        if name in ("custom_jvp_call", "custom_vjp_call") and _can_trace_rule(equation):
            return self._custom(equation)
        if name in callbacks.PRIMITIVES and self.runs_now:
            (token,) = self._add(callbacks.Registered(params["callback"]))
            return _primitive(equation, token, callback=callbacks.dispatch)
        if name == "scan":
            options = *scan_counts(equation), params["length"], params["reverse"], params["unroll"]
            return Operation(program.scan, (self.block(params["jaxpr"]), *options))
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            blocks = self.block(params["cond_jaxpr"]), self.block(params["body_jaxpr"])
            counts = params["cond_nconsts"], params["body_nconsts"]
            return Operation(program.while_loop, (*blocks, *counts))
        if name == "cond" and list(params) == ["branches"]:
            return Operation(program.switch, tuple(map(self.block, params["branches"])))
        if name == "remat2" and not params["differentiated"] and params["prevent_cse"] in (0, 1):
            body = self.block(params["jaxpr"])
            return Operation(program.checkpoint, (body, params["prevent_cse"], params["policy"]))
        return _primitive(equation)

    def _call(self, code: Program, constants: list[Any]) -> Operation:
        return Operation(program.call, (code, self._add(*constants)))

    def _jit(self, closed: Any) -> Operation | Block:
        if self.open_rules or self.outline:  # It may call the rule that is being read.
            return self.block(closed)
        read = functools.partial(_jaxpr_program, closed, self.runs_now)
        return self._call(*jaxprs.cached(closed, ("program", self.runs_now), read))

    def _custom(self, equation: JaxprEqn) -> Operation | Block:
        if self.outline:
            return self.block(equation.params["call_jaxpr"])
        if self.open_rules:
            return self._rule(equation)
        if (source := _source_in_jax(equation)) is None:
            return self._call(*_rule_program(equation, self.runs_now))
        key = source, keys.key_of(equation.params["call_jaxpr"])
        return self._call(*_jax_rule_program(Keyed(key, [equation])))

    def _rule(self, equation: JaxprEqn) -> Operation:
        """Reads the derivative too, and that of each rule in it, until one comes up again."""
        differentiable, derivative = trace_derivative(equation, equation.params["num_consts"])

        def read(capture: _Capture) -> Rule:
            blocks: Any = derivative
            if not isinstance(derivative, str):
                blocks = tuple(map(capture.block, derivative))
            return Rule(capture.block(equation.params["call_jaxpr"]), differentiable, blocks)

        shallow = _Capture(self.runs_now, outline=True)
        outline = read(shallow)
        for number, (other, constants) in self.open_rules.items():
            if outline == other and all(map(_equal, shallow.constants, constants)):
                return Operation(program.custom, (number,))
        if len(self.open_rules) >= MAX_DERIVATIVE_ORDER:
            derivative = (
                f"Each derivative of {_name(equation)} has a new custom rule, and at most "
                f"{MAX_DERIVATIVE_ORDER} of those are followed."
            )
        number = len(self.rules)
        self.rules.append(None)
        self.open_rules[number] = outline, shallow.constants
        self.rules[number] = read(self)
        del self.open_rules[number]
        return Operation(program.custom, (number,))


def _jaxpr_program(closed: Any, runs_now: bool) -> tuple[Program, list[Any]]:
    capture = _Capture(runs_now)
    return Program.of(capture.block(closed), capture.rules), capture.constants


def _rule_program(equation: JaxprEqn, runs_now: bool) -> tuple[Program, list[Any]]:
    """A program of its own, since a rule is passed all of its program's constants."""
    capture = _Capture(runs_now)
    code = Program.of(capture._rule(equation), capture.rules)
    if not code.has_loop:
        return code, capture.constants
    # The derivatives of an ODE solver hold thousands of numbers, of which a solve reads few.
    packed = _pack(capture.constants)
    outer = Program.of(Operation(program.call_still_packed, (code, tuple(packed))))
    return outer, list(packed.values())


@functools.lru_cache(256)
def _jax_rule_program(equation: Keyed) -> tuple[Program, list[Any]]:
    """Tracing the rule of `jnp.logaddexp` takes longer than many a solve, and it never changes."""
    return _rule_program(equation.value.pop(), False)  # The equation holds on to its whole trace.


def _source_in_jax(equation: JaxprEqn) -> str | None:
    """Where a rule is defined, if that is among JAX's own mathematical functions."""
    rule = equation.params.get("jvp_jaxpr_fun")
    is_jaxs = rule is not None and (rule.debug_info.func_filename or "").startswith(_JAX_FUNCTIONS)
    return rule.debug_info.func_src_info if rule and is_jaxs else None


def _primitive(equation: JaxprEqn, *leading: int, **changes: Any) -> Operation:
    key = keys.equation_key(equation, equation.params | changes)
    bind: Any = jaxprs.as_function(equation, **changes)
    if equation.primitive is lax.dot_general_p and equation.params["precision"] == HIGHEST:
        bind = functools.partial(highest_precision, bind)
    return Operation(program.primitive, (Keyed(key, bind), *leading))


def _is_fast_exponent(equation: JaxprEqn, atom: Any) -> bool:
    is_exponent = equation.primitive is lax.pow_p and atom is equation.invars[1]
    return is_exponent and isinstance(atom, Literal) and float(np.real(atom.val)) in _FAST_EXPONENTS


def _is_users_jit(equation: JaxprEqn) -> bool:
    """Any other stays as it is, and is keyed by all that it holds."""
    params, body = equation.params, jaxprs.callee(equation)
    shardings = (*params["in_shardings"], *params["out_shardings"])
    if keys.is_staged(equation) or any(isinstance(s, jax.sharding.Sharding) for s in shardings):
        return False
    source = body.jaxpr.debug_info.func_filename or ""
    return bool(body.consts) or not source.startswith(_LIBRARIES)


def _is_number(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool)


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _can_trace_rule(equation: JaxprEqn) -> bool:
    """With symbolic zeros there is a rule for each set of operands, so it is keyed by identity."""
    return not equation.params["symbolic_zeros"] and all(map(_is_inexact, equation.outvars))


def _name(equation: JaxprEqn) -> str:
    return str(jaxprs.callee(equation).jaxpr.debug_info.func_name)


def trace_derivative(equation: JaxprEqn, first: int) -> tuple[tuple[int, ...], Any]:
    """The operands that a custom rule follows; and its jaxprs, or why it has none.

    Those before `first` are values that the function closed over.
    """
    chosen = tuple(i for i, atom in enumerate(equation.invars) if i >= first and _is_inexact(atom))
    types = [atom.aval for atom in equation.invars]
    pullbacks: list[Any] = []

    def of_chosen(operands: Sequence[Any], *values: Any) -> list[Any]:
        given = dict(zip(chosen, values, strict=True))
        merged = (given.get(i, operand) for i, operand in enumerate(operands))
        return jaxprs.as_function(equation)(*merged)

    def jvp(operands: list[Any], tangents: list[Any]) -> Any:
        function = functools.partial(of_chosen, operands)
        return jax.jvp(function, [operands[i] for i in chosen], tangents)

    def forward(operands: list[Any]) -> Any:
        function = functools.partial(of_chosen, operands)
        results, pullback = jax.vjp(function, *(operands[i] for i in chosen))
        pullbacks.append(jax.tree.structure(pullback))
        return results, jax.tree.leaves(pullback)

    def backward(residuals: list[Any], cotangents: list[Any]) -> Any:
        return pullbacks.pop().unflatten(residuals)(cotangents)

    try:
        if equation.primitive.name == "custom_jvp_call":
            return chosen, [jax.make_jaxpr(jvp)(types, [types[i] for i in chosen])]
        ahead = jax.make_jaxpr(forward)(types)
        results, count = list(ahead.out_avals), len(equation.outvars)
        return chosen, [ahead, jax.make_jaxpr(backward)(results[count:], results[:count])]
    except Exception as error:  # It is an error only if this derivative is needed.
        if type(error).__name__ == "CustomVJPException" and chosen:
            # An equation that was evaluated again no longer counts what it closed over.
            return trace_derivative(equation, first + 1)
        return chosen, f"The custom derivative of {_name(equation)} failed: {error!r}"
