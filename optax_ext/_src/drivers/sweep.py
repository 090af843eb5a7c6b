"""One function over a grid of inputs, compiled once."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from optax_ext._src.compat import deadlock, platforms
from optax_ext._src.core import checks, sharding
from optax_ext._src.tracing import capture, float64, intake, interrupts, staging
from optax_ext._src.tracing.staging import Static, UserFunction
from optax_ext._src.types import PyTree

MAX_POINTS = 2**31 - 1


class _Plan(NamedTuple):
    fn: Any
    shape: Any  # Of the grid.
    batch_size: Any


def sweep(
    fn: Callable[..., PyTree],
    *axes: PyTree,
    grid: bool = True,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> PyTree:
    """Evaluates `fn(x, y, ...)` for each `x` of the first axis, each `y` of the second, and so on.

    On a CPU the points run in turn, since under `vmap` every solve would wait for the slowest. On
    an accelerator they run under `vmap`. Outside a trace they are shared among the local devices,
    or among the cores of a single CPU.

    Args:
        fn: Takes one entry of each axis, and returns any pytree of arrays.
        *axes: Each is a list of numbers, or a pytree of arrays that share a leading dimension.
        grid: True gives each output one leading dimension for each axis. False zips the axes.
        batch_size: How many points run together under `vmap`, on each device or core.
        mesh: Shares the points among all of this `jax.sharding.Mesh`, inside a trace too. Each of
            its processes makes the same call, and gets the whole result.

    Example:
        >>> ox.sweep(lambda x, y: x * y, [1, 2], [3, 4, 5]).tolist()
        [[3, 4, 5], [6, 8, 10]]
    """
    checks.function("fn", fn, "of one entry of each axis")
    axes = tuple(_as_axis(f"axis {number}", axis) for number, axis in enumerate(axes))
    shape = _shape(axes, grid)
    if batch_size is not None:
        batch_size = checks.static_int("batch_size", batch_size)
    plan = _Plan(UserFunction(interrupts.lending(fn)), Static(shape), Static(batch_size))
    count = math.prod(shape)
    is_set = not jax.sharding.get_abstract_mesh().empty
    if mesh is not None:
        mesh = sharding.checked(mesh)
        # Results on explicit axes could be differentiated only under `jax.set_mesh`.
        return _on_mesh(plan, mesh if is_set else Mesh(mesh.devices, mesh.axis_names), axes)
    devices = jax.local_devices()
    cores = (os.cpu_count() or 1) if devices[0].platform == "cpu" else 1
    num_parts = min(len(devices) if len(devices) > 1 else cores, count)
    positions = _positions(count, num_parts)

    # Under `jax.set_mesh` the devices are those of `fn`'s own arrays.
    if num_parts == 1 or is_set or not capture.is_eager():
        return staging.call(_whole, plan=plan, axes=axes)
    first = jax.device_put(positions[0])

    def on_cores(jitted: Any, inputs: tuple[Any, ...]) -> list[PyTree] | None:
        traced = jitted.trace(*inputs)
        in_turn = platforms.is_cpu() and deadlock.blocks_a_thread(traced.jaxpr.jaxpr)
        if len(devices) > 1 and not in_turn:
            return None
        # Compiled here, since another thread would not see settings such as `jax.enable_x64()`.
        compiled = traced.lower().compile()
        x64 = float64.is_enabled()

        def run(part: np.ndarray) -> PyTree:
            arguments = jax.tree.map(lambda x: part if x is first else x, inputs)
            with jax.enable_x64(x64):
                return jax.block_until_ready(compiled(*arguments))

        num_threads = 1 if in_turn else num_parts
        with ThreadPoolExecutor(num_threads) as pool, interrupts.cancelling(inputs[-1]):
            return list(pool.map(run, positions))

    parts = staging.using(on_cores, _at, {"plan": plan, "axes": axes, "positions": first})
    if parts is None:
        return _on_mesh(plan, Mesh(np.array(devices[:num_parts]), ("points",)), axes)
    return jax.tree.map(functools.partial(_joined, shape), *parts)


def _positions(count: int, num_parts: int) -> np.ndarray:
    """Equal parts are one compilation. The last is padded by repeating its last point."""
    positions = np.arange(-(-count // num_parts) * num_parts, dtype=np.int32).reshape(num_parts, -1)
    return np.minimum(positions, count - 1)


def _as_axis(name: str, axis: PyTree) -> PyTree:
    if isinstance(axis, list | tuple | range) and all(
        np.ndim(entry) == 0 and jax.tree_util.all_leaves([entry]) for entry in axis
    ):
        on_device = any(isinstance(entry, Array) for entry in axis)
        axis = jnp.stack(list(axis)) if on_device else np.asarray(axis)
    return jax.device_put(intake.take(name, axis))


def _shape(axes: tuple[PyTree, ...], grid: bool) -> tuple[int, ...]:
    if not axes:
        raise ValueError("sweep needs at least one axis: call sweep(fn, values).")
    lengths = []
    for number, axis in enumerate(axes):
        shapes = [leaf.shape for leaf in jax.tree.leaves(axis)]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                f"axis {number} must hold arrays that share a leading dimension of at least 1, "
                f"got shapes {shapes[:8]}."
            )
        lengths.append(shapes[0][0])
    if not grid and len(set(lengths)) > 1:
        raise ValueError(f"With grid=False the axes must have one length, got {lengths}.")
    shape = tuple(lengths if grid else lengths[:1])
    if math.prod(shape) > MAX_POINTS:
        raise ValueError(f"A grid of shape {shape} has over {MAX_POINTS:,} points.")
    return shape


def _at(plan: _Plan, axes: tuple[PyTree, ...], positions: Array) -> PyTree:
    def point(position: Array) -> PyTree:
        entries = []
        for number, axis in enumerate(axes):
            index = position  # Zipped axes all take it.
            if len(plan.shape) > 1:
                index = position // math.prod(plan.shape[number + 1 :]) % plan.shape[number]
            take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
            entries.append(jax.tree.map(take, axis))
        return plan.fn(interrupts.current_flag(), *entries)

    if plan.batch_size is None and platforms.is_cpu():
        return lax.map(point, positions.astype(jnp.uint32))
    # Whole batches, since `lax.map` would trace and compile a remainder on its own.
    count = len(positions)
    size = min(plan.batch_size or count, count)
    batches = jnp.pad(positions, (0, -count % size), "edge").reshape(-1, size)
    found = lax.map(jax.vmap(point), batches)
    return jax.tree.map(lambda x: x.reshape(batches.size, *x.shape[2:])[:count], found)


def _gridded(shape: tuple[int, ...], x: Any) -> Any:
    return x[: math.prod(shape)].reshape(shape + x.shape[1:])


def _whole(plan: _Plan, axes: tuple[PyTree, ...]) -> PyTree:
    found = _at(plan, axes, jnp.arange(math.prod(plan.shape), dtype=jnp.int32))
    return jax.tree.map(functools.partial(_gridded, plan.shape), found)


def _on_mesh(plan: _Plan, mesh: Mesh, axes: tuple[PyTree, ...]) -> PyTree:
    shape = plan.shape.value
    positions = _positions(math.prod(shape), mesh.size).ravel()
    positions = sharding.put(mesh, sharding.split(mesh), positions)
    axes = sharding.put(mesh, jax.P(), axes)
    found = staging.call(_on_each_device, plan=plan, mesh=mesh, axes=axes, positions=positions)
    if checks.is_traced(found):
        return jax.tree.map(functools.partial(_gridded, shape), sharding.gathered(mesh, found))
    if mesh.is_multi_process:
        # Apart from the work, since CPU devices abort if one is a minute late for an exchange.
        found = sharding.gathered(mesh, jax.block_until_ready(found))
    return jax.tree.map(functools.partial(_joined, shape), found)


def _on_each_device(plan: _Plan, mesh: Mesh, axes: tuple[PyTree, ...], positions: Array) -> PyTree:
    split = sharding.split(mesh)
    on_each = sharding.on_each(mesh, functools.partial(_at, plan), (jax.P(), split), split)
    return on_each(axes, positions)


def _joined(shape: tuple[int, ...], *parts: Array) -> Array:
    """On the host, which compiles nothing, and ties the result to no device."""
    if jnp.issubdtype(parts[0].dtype, jax.dtypes.prng_key):
        data = _joined(shape, *map(jax.random.key_data, parts))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(parts[0]))
    return jax.device_put(_gridded(shape, np.concatenate(parts)))
