"""The learner's loops on a mesh, where each device holds one run of the table's features."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from optax_ext._src.core.rule import Rule
from optax_ext._src.sparse import loop, routing
from optax_ext._src.sparse.blocks import Plan
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.routing import Parcels
from optax_ext._src.sparse.state import LearnerState, initial


def check_mesh(mesh: Any, num_features: int) -> None:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            'mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), ("x",))'
            f", got {mesh!r}."
        )
    processes = [device.process_index for device in mesh.devices.flat]
    if len({processes.count(own) for own in {*processes, jax.process_index()}}) > 1:
        raise ValueError("mesh must have as many devices of this process as of each of its others.")
    if num_features % mesh.size:
        raise ValueError(
            f"num_features is {num_features:,}, which the mesh's {mesh.size} devices cannot share "
            f"equally: use {-(-num_features // mesh.size) * mesh.size:,}."
        )


def _state_specs(mesh: Mesh) -> Any:
    whole: Any = jax.P()
    return LearnerState(*[whole] * len(LearnerState._fields))._replace(table=_split(mesh))


def _split(mesh: Mesh) -> Any:
    return jax.P(mesh.axis_names)


def _on_each(mesh: Mesh, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def placed(mesh: Mesh, state: LearnerState) -> LearnerState:
    """A state from anywhere, such as one device or another mesh."""
    return jax.tree.map(functools.partial(_put, mesh), _state_specs(mesh), state)


def _put(mesh: Mesh, spec: Any, arrays: Any) -> Any:
    sharding = jax.NamedSharding(mesh, spec)

    def put(array: Any) -> Array:
        if isinstance(array, Array) and (
            sharding.is_fully_addressable or not array.is_fully_addressable
        ):
            return jax.device_put(array, sharding)
        # `device_put` would gather a copy from every process, to see that they are equal.
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(put, arrays)


def initial_state(
    mesh: Mesh, table_shape: tuple[int, ...], rule: Rule, coef: Any, intercept: Any
) -> LearnerState:
    coef = _put(mesh, _split(mesh) if coef.shape[:1] == table_shape[:1] else jax.P(), coef)
    return _initial_state(mesh, table_shape, rule, coef, intercept)


@loop.compiled(static_argnums=(0, 1))
def _initial_state(
    mesh: Mesh, table_shape: tuple[int, ...], rule: Rule, coef: Array, intercept: Array | None
) -> LearnerState:
    own = functools.partial(initial, (table_shape[0] // mesh.size, *table_shape[1:]))
    specs = jax.P(), _split(mesh) if coef.shape[:1] == table_shape[:1] else jax.P(), jax.P()
    return _on_each(mesh, own, specs, _state_specs(mesh))(rule, coef, intercept)


@loop.compiled(static_argnums=(0, 1, 2), donate_argnums=4)
def learn_span(
    mesh: Mesh, loss: Loss, plan: Plan, rule: Rule, state: LearnerState, *sent: Any
) -> tuple[LearnerState, Array]:
    def learn(rule: Rule, state: LearnerState, parcels: Parcels, size: Array) -> Any:
        span = routing.delivered(mesh, plan, parcels, size)
        return loop.learn_span_traced(loss, plan._replace(axes=mesh.axis_names), rule, state, span)

    specs = jax.P(), _state_specs(mesh), _split(mesh), jax.P()
    return _on_each(mesh, learn, specs, (_state_specs(mesh), jax.P()))(rule, state, *sent)


@loop.compiled(static_argnums=(0, 1))
def predict_span(mesh: Mesh, plan: Plan, rule: Rule, state: LearnerState, *sent: Any) -> Array:
    def predict(rule: Rule, state: LearnerState, parcels: Parcels, size: Array) -> Array:
        span = routing.delivered(mesh, plan, parcels, size)
        return loop.predict_span(plan._replace(axes=mesh.axis_names), rule, state, span)

    specs = jax.P(), _state_specs(mesh), _split(mesh), jax.P()
    return _on_each(mesh, predict, specs, jax.P())(rule, state, *sent)
