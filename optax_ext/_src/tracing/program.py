"""A traced function without its data: hashable, comparable, and ready to run on other data.

`capture` makes a `Program` of a jaxpr. Each array and number that the function closed over becomes
a numbered constant, also inside loops, branches and custom derivative rules.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.compat import xla_cpu
from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.tracing.keys import Keyed

# A variable's number, `~i` for constant i, or a literal that is part of the program.
Operand = int | Keyed
# For each packed constant, the number of the array that it is, or those of the scalars in it.
Layout = tuple[int | tuple[int, ...], ...]
Values = Sequence[Any]


class Scope(NamedTuple):
    rules: tuple["Rule", ...]
    constants: Any  # By number.


class Operation(NamedTuple):
    """One of the functions at the end of this module, with the options that it is compared by."""

    function: Callable[..., Sequence[Any]]
    options: tuple[Hashable, ...]

    def apply(self, scope: Scope, *operands: Any) -> Sequence[Any]:
        return self.function(scope, operands, *self.options)


class Block(NamedTuple):
    """Variables are numbered in order: the inputs, and then each equation's results."""

    equations: tuple[tuple["Operation | Block", tuple[Operand, ...]], ...]
    outputs: tuple[Operand, ...]

    def apply(self, scope: Scope, *inputs: Any) -> list[Any]:
        values = list(inputs)

        def read(operand: Operand) -> Any:
            if isinstance(operand, Keyed):
                return operand.value
            return values[operand] if operand >= 0 else scope.constants[~operand]

        for operation, operands in self.equations:
            values += operation.apply(scope, *map(read, operands))
        return list(map(read, self.outputs))


class Rule(NamedTuple):
    """A `custom_jvp` or `custom_vjp` function."""

    primal: Block
    differentiable: tuple[int, ...]  # The operands that the derivative follows.
    # One block for a JVP; forward and backward for a VJP; or the error that tracing the rule gave.
    derivative: tuple[Block, ...] | str


class Program:
    """Equal programs are one object, so they are compared by identity."""

    def __init__(self, body: Operation | Block, rules: tuple[Rule, ...]) -> None:
        def program(constants: Sequence[Any], *inputs: Any) -> list[Any]:
            return list(body.apply(Scope(rules, constants), *inputs))

        self._function = program
        self.run = jax.jit(program)  # So that it is traced once, however many places call it.
        self.has_loop = _has_loop((body, rules))
        self.num_operations = _num_operations((body, rules))

    @classmethod
    def of(cls, body: Operation | Block, rules: Sequence[Rule] = ()) -> "Program":
        key = Keyed((body, tuple(rules)))
        return _interned.get(key) or _interned.setdefault(key, cls(*key.key))

    @functools.cached_property
    def run_outlined(self) -> Any:
        return xla_cpu.outlined(self._function)


_interned: weakref.WeakValueDictionary[Keyed, Program] = weakref.WeakValueDictionary()


def _has_loop(part: Any) -> bool:
    if isinstance(part, tuple):
        return any(map(_has_loop, part))
    return part is scan or part is while_loop or (isinstance(part, Program) and part.has_loop)


def _num_operations(part: Any) -> int:
    if isinstance(part, tuple):
        return isinstance(part, Operation) + sum(map(_num_operations, part))
    return part.num_operations if isinstance(part, Program) else 0


def primitive(scope: Scope, operands: Values, bind: Keyed, *leading: int) -> Values:
    """The constants that `leading` numbers go before the operands."""
    return bind.value(*(scope.constants[number] for number in leading), *operands)


def call(scope: Scope, operands: Values, program: Program, constants: range) -> Values:
    return program.run(tuple(scope.constants[number] for number in constants), *operands)


def call_packed(
    scope: Scope, operands: Values, program: Program, layout: Layout, is_outlined: bool
) -> Values:
    constants: dict[int, Any] = {}
    for numbers, value in zip(layout, scope.constants, strict=True):
        if isinstance(numbers, int):
            constants[numbers] = value
        else:
            constants.update(zip(numbers, jnp.unstack(value), strict=True))
    run = program.run_outlined if is_outlined else program.run
    return run(tuple(constants[number] for number in sorted(constants)), *operands)


@pytree_node
@dataclasses.dataclass(frozen=True, eq=False)
class _Packed:
    """Constants by number. A scalar is cut from its vector only where it is read."""

    arrays: Sequence[Any]
    layout: Layout = dataclasses.field(metadata={"static": True})

    def __getitem__(self, number: int) -> Any:
        for array, numbers in zip(self.arrays, self.layout, strict=True):
            if numbers == number:
                return array
            if isinstance(numbers, tuple) and number in numbers:
                return lax.index_in_dim(array, numbers.index(number), keepdims=False)
        raise IndexError(number)


def call_still_packed(scope: Scope, operands: Values, program: Program, layout: Layout) -> Values:
    return program.run(_Packed(scope.constants, layout), *operands)


def scan(
    scope: Scope, operands: Values, body: Block, num_fixed: int, num_carried: int, *options: Any
) -> Values:
    """`options` are the `length`, `reverse` and `unroll` of `lax.scan`."""
    fixed, rest = operands[:num_fixed], operands[num_fixed:]

    def step(carry: list[Any], entries: Values) -> tuple[list[Any], list[Any]]:
        results = body.apply(scope, *fixed, *carry, *entries)
        return results[:num_carried], results[num_carried:]

    carry, stacked = lax.scan(step, list(rest[:num_carried]), rest[num_carried:], *options)
    return [*carry, *stacked]


def while_loop(
    scope: Scope, operands: Values, cond: Block, body: Block, num_for_cond: int, num_for_body: int
) -> Values:
    for_cond, rest = operands[:num_for_cond], operands[num_for_cond:]
    return lax.while_loop(
        lambda carry: cond.apply(scope, *for_cond, *carry)[0],
        lambda carry: body.apply(scope, *rest[:num_for_body], *carry),
        list(rest[num_for_body:]),
    )


def switch(scope: Scope, operands: Values, *branches: Block) -> Values:
    functions = [functools.partial(branch.apply, scope) for branch in branches]
    return lax.switch(operands[0], functions, *operands[1:])


def checkpoint(
    scope: Scope, operands: Values, body: Block, prevent_cse: bool, policy: Any
) -> Values:
    function = functools.partial(body.apply, scope)
    return jax.checkpoint(function, prevent_cse=prevent_cse, policy=policy)(*operands)


def custom(scope: Scope, operands: Values, number: int) -> Values:
    """Calls a rule by its number, since a derivative usually calls its own function again."""
    rules, num_operands = scope.rules, len(operands)
    primal, differentiable, derivative = rules[number]

    # A rule may not close over tracers, so the constants are an argument.
    def run(block: Any, constants: Values, *inputs: Any) -> list[Any]:
        return block.apply(Scope(rules, constants), *inputs)

    def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        if isinstance(derivative, str):
            raise TypeError(derivative)
        results = run(derivative[0], *primals, *(tangents[1 + i] for i in differentiable))
        return results[: len(primal.outputs)], results[len(primal.outputs) :]

    def forward(constants: Values, *inputs: Any) -> tuple[list[Any], Any]:
        results = run(derivative[0], constants, *inputs)
        return results[: len(primal.outputs)], (constants, results[len(primal.outputs) :])

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        results = run(derivative[1], saved[0], *saved[1], *cotangents)
        by_operand = dict(zip(differentiable, results, strict=True))
        return None, *map(by_operand.get, range(num_operands))

    function: Any = lambda constants, *inputs: run(primal, constants, *inputs)  # noqa: E731
    if isinstance(derivative, str) or len(derivative) == 1:
        function = jax.custom_jvp(function)
        function.defjvp(jvp)
    else:
        function = jax.custom_vjp(function)
        function.defvjp(forward, backward)
    return function(lax.stop_gradient(scope.constants), *operands)
