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

from optax_ext._src.core import checks, meshes
from optax_ext._src.core.functions import hashable
from optax_ext._src.core.types import PyTree
from optax_ext._src.drivers import deadlock

_MOST_POINTS = 2**31 - 1


class _Plan(NamedTuple):
    fn: Callable[..., PyTree]
    shape: tuple[int, ...]
    batch_size: int | None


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
    axes = tuple(_as_axis(axis) for axis in axes)
    shape = _shape(axes, grid)
    if batch_size is not None:
        batch_size = checks.size("batch_size", batch_size)
    plan, count = _Plan(hashable(fn), shape, batch_size), math.prod(shape)
    is_set = not jax.sharding.get_abstract_mesh().empty
    if mesh is not None:
        mesh = meshes.checked(mesh)
        # Results on explicit axes could be differentiated only under `jax.set_mesh`.
        return _on_mesh(plan, mesh if is_set else Mesh(mesh.devices, mesh.axis_names), axes)
    devices = jax.local_devices()
    cores = (os.cpu_count() or 1) if devices[0].platform == "cpu" else 1
    shares = min(len(devices) if len(devices) > 1 else cores, count)
    positions = _positions(count, shares)

    # Under `jax.set_mesh` the devices are those of `fn`'s own arrays.
    if shares == 1 or is_set or not _can_be_shared(plan, axes, positions[0]):
        return _whole(plan, axes)
    if len(devices) > 1:
        return _on_mesh(plan, Mesh(np.array(devices[:shares]), ("points",)), axes)
    # Compiled here, since another thread would not see settings such as `jax.enable_x64()`.
    compiled = _at.lower(plan, axes, positions[0]).compile()
    with ThreadPoolExecutor(shares) as pool:
        parts = list(pool.map(lambda own: jax.block_until_ready(compiled(axes, own)), positions))
    return jax.tree.map(functools.partial(_joined, shape), *parts)


def _positions(count: int, shares: int) -> np.ndarray:
    """Equal shares are one compilation. The last is padded by repeating its last point."""
    positions = np.arange(-(-count // shares) * shares, dtype=np.int32).reshape(shares, -1)
    return np.minimum(positions, count - 1)


def _as_axis(axis: PyTree) -> PyTree:
    if isinstance(axis, list | tuple | range) and all(
        np.ndim(entry) == 0 and jax.tree_util.all_leaves([entry]) for entry in axis
    ):
        on_device = any(isinstance(entry, Array) for entry in axis)
        axis = jnp.stack(list(axis)) if on_device else np.asarray(axis)
    return jax.device_put(axis)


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
    if math.prod(shape) > _MOST_POINTS:
        raise ValueError(f"A grid of shape {shape} has over {_MOST_POINTS:,} points.")
    return shape


def _can_be_shared(plan: _Plan, axes: tuple[PyTree, ...], positions: np.ndarray) -> bool:
    if checks.is_traced(axes):
        return False
    traced = jax.make_jaxpr(_at, static_argnums=0)(plan, axes, positions)
    if checks.is_traced(traced.consts):  # `fn` closes over a tracer.
        return False
    return jax.default_backend() != "cpu" or not deadlock.blocks_a_thread(traced.jaxpr)


@functools.partial(jax.jit, static_argnums=0)
def _at(plan: _Plan, axes: tuple[PyTree, ...], positions: Array) -> PyTree:
    def point(position: Array) -> PyTree:
        entries = []
        for number, axis in enumerate(axes):
            index = position  # Zipped axes all take it.
            if len(plan.shape) > 1:
                index = position // math.prod(plan.shape[number + 1 :]) % plan.shape[number]
            take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
            entries.append(jax.tree.map(take, axis))
        return plan.fn(*entries)

    if plan.batch_size is None and jax.default_backend() == "cpu":
        return lax.map(point, positions.astype(jnp.uint32))
    # Whole batches, since `lax.map` would trace and compile a remainder on its own.
    count = len(positions)
    size = min(plan.batch_size or count, count)
    batches = jnp.pad(positions, (0, -count % size), "edge").reshape(-1, size)
    found = lax.map(jax.vmap(point), batches)
    return jax.tree.map(lambda x: x.reshape(batches.size, *x.shape[2:])[:count], found)


def _gridded(shape: tuple[int, ...], x: Any) -> Any:
    return x[: math.prod(shape)].reshape(shape + x.shape[1:])


@functools.partial(jax.jit, static_argnums=0)
def _whole(plan: _Plan, axes: tuple[PyTree, ...]) -> PyTree:
    found = _at(plan, axes, jnp.arange(math.prod(plan.shape), dtype=jnp.int32))
    return jax.tree.map(functools.partial(_gridded, plan.shape), found)


def _on_mesh(plan: _Plan, mesh: Mesh, axes: tuple[PyTree, ...]) -> PyTree:
    positions = _positions(math.prod(plan.shape), mesh.size).ravel()
    positions = meshes.put(mesh, meshes.split(mesh), positions)
    found = _shares(plan, mesh, meshes.put(mesh, jax.P(), axes), positions)
    if checks.is_traced(found):
        return jax.tree.map(functools.partial(_gridded, plan.shape), meshes.gathered(mesh, found))
    if mesh.is_multi_process:
        # Apart from the work, since CPU devices abort if one is a minute late for an exchange.
        found = meshes.gathered(mesh, jax.block_until_ready(found))
    return jax.tree.map(functools.partial(_joined, plan.shape), found)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _shares(plan: _Plan, mesh: Mesh, axes: tuple[PyTree, ...], positions: Array) -> PyTree:
    share, split = functools.partial(_at, plan), meshes.split(mesh)
    return meshes.on_each(mesh, share, (jax.P(), split), split)(axes, positions)


def _joined(shape: tuple[int, ...], *parts: Array) -> Array:
    """On the host, which compiles nothing, and ties the result to no device."""
    if jnp.issubdtype(parts[0].dtype, jax.dtypes.prng_key):
        data = _joined(shape, *map(jax.random.key_data, parts))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(parts[0]))
    return jax.device_put(_gridded(shape, np.concatenate(parts)))
