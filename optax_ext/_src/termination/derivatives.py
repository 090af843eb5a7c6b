"""An objective's gradient and Hessian, traced in the user's precision and run in any."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.termination.candidate import Coordinates, relative_length
from optax_ext._src.termination.tolerances import Precision
from optax_ext._src.tracing.widening import Function
from optax_ext._src.types import PyTree, Scalar

# The Hessian is formed up to this many parameters, where its eigenvalues take about 10 ms,
MAX_DENSE = 256
# and if that reads at most this many entries of data, or takes no more products than CG would.
MAX_DENSE_ENTRIES = 2**32
ALWAYS_DENSE = 32
# Columns of the Hessian are computed together while an intermediate stays below this size.
MAX_BATCH_ENTRIES = 2**22


class Evaluation(NamedTuple):
    """The objective at a point, and the box in which it is smooth."""

    value: Array
    grad: PyTree  # 0 where a bound, or the kink of an L1 penalty, holds the parameter.
    bounds: tuple[PyTree, PyTree] | None = None  # They are equal where it is held.

    def clip(self, x: PyTree) -> PyTree:
        return x if self.bounds is None else jax.tree.map(jnp.clip, x, *self.bounds)


# (params, seed, *data). The gradient is pulled back from `seed`, which is 1. As an argument, it
# makes the gradient of a linear term part of what is widened.
Evaluate = Callable[..., Evaluation]


def with_gradient(objective: Callable[..., Array]) -> Evaluate:
    def evaluate(params: PyTree, seed: Array, *data: Any) -> Evaluation:
        value, pullback = jax.vjp(lambda x: objective(x, *data).astype(seed.dtype), params)
        return Evaluation(value, jax.tree.map(jnp.conj, pullback(seed)[0]))

    return evaluate


def within(found: Evaluation, params: PyTree, lower: PyTree, upper: PyTree) -> Evaluation:
    """Holds each parameter that the gradient presses against its bound."""

    def is_held(x: Array, grad: Array, low: Array, high: Array) -> Array:
        return Box(low, high).is_binding(x, grad)

    held = jax.tree.map(is_held, params, found.grad, lower, upper)
    grad = jax.tree.map(lambda is_held, g: jnp.where(is_held, 0, g), held, found.grad)
    lower, upper = (jax.tree.map(jnp.where, held, params, side) for side in (lower, upper))
    return Evaluation(found.value, grad, (lower, upper))


class Objective(NamedTuple):
    """It is traced once, and bound to a precision and to data before it is evaluated."""

    coordinates: Coordinates
    functions: Sequence[Any]  # The evaluation, and the Hessian's products if JAX can derive them.
    batch_size: int  # Of those products, if the coordinates are flat.
    data: tuple[Any, ...] = ()  # The arguments after the parameters, from the seed on.
    newton_step: Callable[..., Any] | None = None  # Of a `LocalModel`, if the caller has its own.

    @classmethod
    def without_hessian(cls, evaluate: Evaluate, params: PyTree, *data: Any) -> "Objective":
        """For real parameters, and a caller that will give it a `newton_step`."""
        seed = jnp.ones((), trees.scalar_type(params))
        return cls(Coordinates(params, False), [Function.of(evaluate, params, seed, *data)], 1)

    @classmethod
    def trace(cls, evaluate: Evaluate, params: PyTree, *data: Any) -> "Objective":
        seed = jnp.ones((), trees.scalar_type(params))
        evaluate = jax.jit(evaluate)
        plain = Function.of(evaluate, params, seed, *data)
        size = trees.size(Coordinates(params, False).encode(params))
        affordable = size <= MAX_DENSE and size * plain.num_entries <= MAX_DENSE_ENTRIES
        coordinates = Coordinates(params, size <= ALWAYS_DENSE or affordable)
        x = coordinates.encode(params)

        def encoded(x: PyTree, seed: Array, *data: Any) -> Evaluation:
            value, grad, bounds = evaluate(coordinates.decode(x), seed, *data)
            sides: Any = bounds and tuple(map(coordinates.encode, bounds))
            return Evaluation(value, coordinates.encode(grad), sides)

        def product(v: PyTree, x: PyTree, *rest: Any) -> PyTree:
            return jax.jvp(lambda x: encoded(x, *rest).grad, (x,), (v,))[1]

        def products(vectors: Array, *rest: Any) -> Array:
            return jax.vmap(lambda v: product(v, *rest))(vectors)

        first = Function.of(encoded, x, seed, *data)
        batch_size = max(1, min(size, MAX_BATCH_ENTRIES // plain.max_intermediate))
        try:
            if coordinates.is_flat:
                vectors = jnp.zeros((batch_size, size), x.dtype)
                second = Function.of(products, vectors, x, seed, *data)
            else:
                second = Function.of(product, x, x, seed, *data)
        except (TypeError, ValueError, NotImplementedError):  # As for a callback.
            return cls(coordinates, [first], batch_size)
        return cls(coordinates, [first] if second.needs_transpose else [first, second], batch_size)

    def bind(self, functions: Sequence[Any], *data: Any) -> "Objective":
        """`functions` are `self.functions` in the working precision."""
        return self._replace(functions=functions, data=data)

    def evaluate(self, x: PyTree) -> Evaluation:
        return materialize(self.functions[0](x, *self.data))

    @property
    def has_products(self) -> bool:
        return len(self.functions) > 1


class LocalModel(NamedTuple):
    """The objective at a point, to second order."""

    objective: Objective
    x: PyTree
    at: Evaluation
    sizes: PyTree  # The parameters' typical sizes.
    precision: Precision

    @property
    def hessian_eps(self) -> float:
        """Central differences keep two thirds of the digits (Nocedal and Wright, section 8.1)."""
        return self.precision.eps ** (1 if self.objective.has_products else 2 / 3)

    def trial(self, x: PyTree) -> Evaluation:
        """Evaluates the objective. A point that cannot be returned has no value."""
        found = self.objective.evaluate(x)
        size = jnp.maximum(trees.max_norm((x, found.grad)), jnp.abs(found.value))
        fits = size <= float(self.precision.returned.max)
        return found._replace(value=jnp.where(fits, found.value, jnp.nan))

    def along(self, length: Scalar, direction: PyTree) -> PyTree:
        """Returns `x + length·direction`, within the bounds."""
        return self.at.clip(trees.add_scale(self.x, length, direction))

    def hessian_times(self, v: PyTree) -> PyTree:
        """With flat coordinates and exact products, `v` is a batch of vectors."""
        objective = self.objective
        if objective.has_products:
            return materialize(objective.functions[1](v, self.x, *objective.data))
        length = relative_length(v, self.sizes)
        h = float(trees.precision(self.x).eps) ** (1 / 3) / jnp.where(length > 0, length, 1)
        ends = [self.along(step, v) for step in (h, -h)]
        change = trees.sub(*(objective.evaluate(end).grad for end in ends))
        taken = relative_length(trees.sub(*ends), self.sizes)  # A bound may cut one side short.
        return trees.scale(length / jnp.where(taken > 0, taken, 1), change)

    def hessian(self) -> Array:
        if not self.objective.has_products:
            rows = lax.map(lambda v: self.hessian_times(v), jnp.diag(self.sizes))
            return rows / self.sizes[:, None]
        size, batch_size = len(self.x), self.objective.batch_size
        basis = jnp.eye(size + -size % batch_size, size, dtype=self.x.dtype)
        if batch_size == size:
            return self.hessian_times(basis)
        rows = lax.map(lambda batch: self.hessian_times(batch), basis.reshape(-1, batch_size, size))
        return rows.reshape(-1, size)[:size]
