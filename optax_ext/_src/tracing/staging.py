"""`jit` for library code that calls users' functions.

`jax.jit` keys on a function's identity, so a changed closure gets the old answer, and an equal but
new function compiles again. Here a `UserFunction` is traced at each call. Its constants become
inputs, and the compiled code is cached under its program.

Library code is traced only when the cache misses. To know what to trace without running that code,
the cache remembers its `Request`s: which function it called, and on what types. One that is not
yet known ends the trace, is remembered and answered, and the trace starts again. A `Derivation`,
which computes inputs from the values of others, is treated alike.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from optax_ext._src.compat import platforms
from optax_ext._src.tracing import (
    callbacks,
    capture,
    collector,
    intake,
    interrupts,
    keys,
    mistakes,
    placement,
    precision,
    segments,
)

# A compiled solve takes about 10 MB, and a request a few kB.
MAX_COMPILED = 64
MAX_REQUESTS = 16 * MAX_COMPILED
_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex)
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction:
    """Marks an argument as a function to trace at each call."""

    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Supplier(UserFunction):
    """It runs on the host at each call, gets the types of its arguments, and returns inputs."""


@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Marks an argument as fixed when compiling. Whatever is not an array or a number is so too."""

    value: Hashable


def user_function(function: Callable[..., Any] | None) -> UserFunction | None:
    return None if function is None else UserFunction(function)


class _Skeleton(NamedTuple):
    """A pytree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]  # For each: an array's type, a `Keyed` value, or a function's number.

    @classmethod
    def of(cls, tree: Any) -> tuple["_Skeleton", list[Any], list[UserFunction]]:
        leaves, structure = jax.tree.flatten(tree)
        parts: list[Any] = []
        arrays: list[Any] = []
        functions: list[UserFunction] = []
        for leaf in leaves:
            if isinstance(leaf, _ARRAY_TYPES):
                parts.append(jax.typeof(leaf))
                arrays.append(leaf)
            elif isinstance(leaf, UserFunction):
                parts.append(len(functions))
                functions.append(leaf)
            else:
                value = leaf.value if isinstance(leaf, Static) else leaf
                parts.append(keys.Keyed(keys.key_of(value), value))
        return cls(structure, tuple(parts)), arrays, functions

    @property
    def types(self) -> list[Any]:
        return [part for part in self.leaves if isinstance(part, jax.core.AbstractValue)]

    def filled(self, arrays: Any, function_at: Any = None) -> Any:
        remaining = iter(arrays)

        def leaf(part: Any) -> Any:
            if isinstance(part, keys.Keyed):
                return part.value
            return function_at(part) if isinstance(part, int) else next(remaining)

        return self.structure.unflatten(map(leaf, self.leaves))


class _Context(NamedTuple):
    """The settings that library code may change, and that change what a function traces to."""

    x64: bool
    precision: str | None
    mesh: Any

    @classmethod
    def current(cls) -> "_Context":
        config: Any = jax.config
        mesh = jax.sharding.get_abstract_mesh()
        return cls(config.jax_enable_x64, precision.current(), mesh)

    def entered(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self != _Context.current():
            stack.enter_context(jax.enable_x64(self.x64))
            stack.enter_context(jax.default_matmul_precision(self.precision))
            stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh))
        return stack


class Request(NamedTuple):
    """A call that library code makes to a user's function."""

    number: int
    arguments: _Skeleton
    context: _Context

    def answer(self, functions: list[UserFunction], inputs: Any, runs_now: bool) -> Any:
        """A pytree that, called on the arguments' arrays, gives what the function would."""
        given = functions[self.number]
        if isinstance(given, Supplier):
            inputs = given.function(*self.arguments.filled(self.arguments.types))
            return jax.tree_util.Partial(_first, inputs)

        @functools.wraps(given.function, updated=())  # For its name in JAX's errors.
        def of_arrays(*arrays: Any) -> Any:
            return given.function(*self.arguments.filled(arrays))

        mesh = self.context.mesh
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        with self.context.entered(), mistakes.explained(given.function):
            return capture.trace(of_arrays, *self.arguments.types, runs_now=runs_now, axes=axes)


class Derivation(NamedTuple):
    """A function that runs on the host at each call, on some of the inputs."""

    function: keys.Keyed
    sources: tuple[int | keys.Keyed | None, ...]  # An input's position, a constant, or unknown.

    def answer(self, functions: list[UserFunction], inputs: Any, runs_now: bool) -> Any:
        leaves = jax.tree.leaves(inputs)

        def concrete(source: int | keys.Keyed | None) -> Any:
            value = leaves[source] if isinstance(source, int) else source and source.value
            return None if isinstance(value, jax.core.Tracer) else value

        return self.function.value(list(map(concrete, self.sources)))


def derived(function: keys.Keyed, arrays: Sequence[Any]) -> Any:
    """Returns `function.value(values)` as inputs of the staged code that is being traced.

    The values are those that `arrays` have at each call, or None where the host does not know them.
    """
    positions, answers = _traced.get()

    def source(array: Any) -> int | keys.Keyed | None:
        if isinstance(array, jax.core.Tracer):
            return positions.get(id(array))
        return keys.Keyed(jax.typeof(array), array)

    request = Derivation(function, tuple(map(source, arrays)))
    if request not in answers:
        raise _Unanswered(request)
    return answers[request]


def _first(value: Any, *ignored: Any) -> Any:
    return value


class _Unanswered(BaseException):
    """Ends a trace. It is no `Exception`, so that no handler on the way takes it for an error."""


# Those of the call under way, which are read only while library code is traced.
_functions: contextvars.ContextVar[list[UserFunction]] = contextvars.ContextVar("functions")
_inside = contextvars.ContextVar("inside", default=False)
# The position of each input, by its tracer's id, and the answers.
_traced: contextvars.ContextVar[tuple[dict[int, int], Any]] = contextvars.ContextVar("traced")


class _StandIn:
    """What library code calls in place of a user's function."""

    def __init__(self, number: int, answers: dict[Request, Any]) -> None:
        self._number = number
        self._answers = answers

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        return _functions.get()[self._number].function

    def __call__(self, *args: Any) -> Any:
        skeleton, arrays, _ = _Skeleton.of(args)
        request = Request(self._number, skeleton, _Context.current())
        if request not in self._answers:
            raise _Unanswered(request)
        return self._answers[request](*arrays)


class _LruCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)


# Both are keyed by the call and by the answers so far.
_requests, _compiled = _LruCache(MAX_REQUESTS), _LruCache(MAX_COMPILED)


def is_inside() -> bool:
    """Whether staged code is being traced. Its users' functions are stand-ins already."""
    return _inside.get()


def _jitted(function: Callable[..., Any], skeleton: _Skeleton, requests: tuple[Any, ...]) -> Any:
    def body(arrays: list[Any], answers: list[Any], flag: Any) -> Any:
        known = dict(zip(requests, answers, strict=True))
        positions = {id(leaf): n for n, leaf in enumerate(jax.tree.leaves((arrays, answers)))}
        token, traced = _inside.set(True), _traced.set((positions, known))
        try:
            with collector.paused(), interrupts.polling(flag) as poll:
                result = function(**skeleton.filled(arrays, lambda number: _StandIn(number, known)))
        finally:
            _inside.reset(token)
            _traced.reset(traced)
        polls.append(poll.is_used)
        return result

    body.__name__ = keys.STAGED_PREFIX + function.__name__.lstrip("_")
    polls: list[bool] = []  # For each trace, whether a loop tests the flag.
    jitted: Any = jax.jit(body)
    jitted.polls = polls
    return jitted


def using(
    action: Callable[[Any, tuple[Any, ...]], _Result],
    function: Callable[..., Any],
    arguments: dict[str, Any],
) -> _Result:
    """Returns `action(jitted, inputs)`, where `jitted(*inputs)` is `function(**arguments)`.

    The last of the inputs is the flag of `interrupts`, or None.
    """
    with callbacks.calling() as under_way:
        result = _using(action, function, arguments)
        if under_way.at_end:
            jax.block_until_ready(result)
        return result


def _using(
    action: Callable[[Any, tuple[Any, ...]], _Result],
    function: Callable[..., Any],
    arguments: dict[str, Any],
) -> _Result:
    arguments = {name: intake.take(name, value) for name, value in arguments.items()}
    skeleton, arrays, functions = _Skeleton.of(arguments)
    key, runs_now = (
        keys.Keyed((function, skeleton, _Context.current(), platforms.current())),
        capture.is_eager(),
    )
    requests: list[Request | Derivation] = []
    answers: list[Any] = []
    while True:
        request = remembered = _requests.get(key)
        if request is None:
            jitted = _compiled.get(key) or _jitted(function, skeleton, tuple(requests))
            flag = interrupts.flag_for_call(runs_now)
            token = _functions.set(functions)
            try:
                result = action(jitted, (arrays, answers, flag))
                break
            except _Unanswered as unanswered:
                request = unanswered.args[0]
                _requests.put(key, request)
            finally:
                _functions.reset(token)
        try:
            answers.append(request.answer(functions, (arrays, answers), runs_now))
        except TypeError:
            if remembered is None:
                raise
            _requests.put(key, None)  # The checks before the call were skipped, and may say why.
            continue
        requests.append(request)
        key = keys.Keyed((key, request, _Skeleton.of(answers[-1])[0]))
    _compiled.put(key, jitted)
    if any(getattr(answer, "callbacks", None) for answer in answers):
        jax.block_until_ready(result)
        jax.effects_barrier()
    return result


def _unmark(arguments: dict[str, Any]) -> dict[str, Any]:
    def plain(leaf: Any) -> Any:
        if isinstance(leaf, UserFunction):
            return leaf.function
        return leaf.value if isinstance(leaf, Static) else leaf

    return jax.tree.map(plain, arguments)


def call(function: Callable[..., _Result], /, **arguments: Any) -> _Result:
    """Returns `function(**arguments)`, from code that is compiled once for equal problems.

    `function` is defined at a module's top level. Arrays and numbers are traced.
    """
    if is_inside():
        return function(**_unmark(arguments))
    if placement.is_worth_trying(arguments):
        with contextlib.suppress(placement.Stays), placement.on_host():
            return using(_run_if_suited, function, arguments)
    return using(_run, function, arguments)


def _run_if_suited(jitted: Any, inputs: tuple[Any, ...]) -> Any:
    placement.check(jitted, inputs)
    return _run(jitted, inputs)


def _run(jitted: Any, inputs: tuple[Any, ...]) -> Any:
    if not capture.is_eager():
        return jitted(*inputs)
    if not hasattr(jitted, "in_segments"):
        _, answers, _ = inputs
        is_light = not any(getattr(answer, "has_loop", False) for answer in answers)
        jitted.in_segments = segments.split(jitted, inputs, is_light)
    run = jitted.in_segments or jitted
    if not any(jitted.polls):
        return run(*inputs)
    with interrupts.cancelling(inputs[-1]):
        result = run(*inputs)
        jax.block_until_ready(jax.tree.leaves(result)[-1:])  # One program computes them all.
    return result
