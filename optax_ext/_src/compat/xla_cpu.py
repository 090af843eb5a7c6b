"""Makes XLA compile a CPU loop of small operations into one kernel, on every supported JAX.

From jax 0.12.1 on it does so by itself. Earlier versions dispatch each operation of a loop alone,
which is some ten times slower, unless the call that holds the loop has the undocumented attribute
`xla_cpu_small_call`. They cannot emit a scatter there. The slow loops are reported in
https://github.com/jax-ml/jax/issues/26145.

Once jax 0.12.1 is the oldest that we support, only `BLOCK_BYTES` is needed, and `marked_loop` for a
loop over large arrays.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import subjaxprs

from optax_ext._src.compat import platforms

_Tree = TypeVar("_Tree")
# Some releases from jax 0.11 on leave a loop unfused if two independent operations in it each
# have 256 KiB of operands, even if they only slice them. So a loop may see one large array, and
# others up to this size in pairs. 0.12.2 fuses it, but the learner is still at least three times
# slower there with blocks of 512 KiB.
BLOCK_BYTES = 112 * 1024
# jax 0.12.2 leaves the learner's loop unfused if it prefetches from a table of twice this size.
MAX_PREFETCHED_BYTES = 2**27
# LLVM unrolls a shorter loop of a marked kernel before it can vectorise it. Of the widths from 8
# to 64, this one did best over rows of 7, 20, 39 and 78 features.
MARKED_TILE = 24

ALIGNMENT = 64  # XLA on a CPU reads an array in place if it starts at a multiple of so many bytes.
# jax 0.11.1, which Colab has, copies the whole array for each `dynamic_update_slice` in a kernel
# (https://github.com/jax-ml/jax/issues/40101). There a loop over a table must use a scatter, and so
# cannot be one kernel. That is slower than copying up to so many bytes.
STORES_IN_PLACE = jax.__version_info__[:3] != (0, 11, 1)
_MAX_COPIED_BYTES = 2**12
CACHE_LINE_BYTES = 64
# Leaves small loops unfused. They then run several times slower, and compile in half the time.
# XLA ignores the name of a pass that it does not have.
QUICK_COMPILATION: dict[str, Any] = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
# Also leaves the code unoptimised, which saves another third. Up to jax 0.10 XLA has an older code
# generator too, which takes half the time.
QUICKEST_COMPILATION = QUICK_COMPILATION | {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICKEST_COMPILATION["xla_cpu_use_fusion_emitters"] = False

# Arrays of up to so many entries are quick even without vectorisation or fusion.
MAX_TINY_ENTRIES = 2**10

# What a marked kernel is known to compile. Anything else, such as a sort or a callback in a user's
# loss, leaves the loop unmarked.
_EMITTABLE = frozenset(
    """
    abs add add_any and broadcast_in_dim ceil clamp concatenate cond convert_element_type copy cos
    custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq exp expm1 floor
    gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg not
    optimization_barrier or pad pow reduce_and reduce_max reduce_min reduce_or reduce_sum rem
    reshape round rsqrt scan select_n shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack while bitcast_convert_type
    """.split()  # noqa: SIM905
)
if jax.__version_info__ >= (0, 12, 1):  # The last is the mark of a loop within the kernel.
    _EMITTABLE |= {"scatter-add", "scatter-max", "xla_metadata_value"}


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an array that XLA on a CPU reads in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def materialize(results: _Tree) -> _Tree:
    """Returns `results`, which XLA then computes only once.

    It would copy a chain of elementwise operations, as a Python loop makes, into each of its users.
    """
    return lax.optimization_barrier(results)


def can_outline() -> bool:
    return platforms.is_cpu() and jax.__version_info__ >= (0, 11, 1)


def outlined(function: Callable[..., Any]) -> Any:
    """Returns its `jit`, which XLA optimises by itself, and once for all equal calls."""
    return jax.jit(function, inline=jax.Inline.XLA_LATE)


def any_outlined(equations: Iterable[Any]) -> bool:
    modes = (equation.params.get("inline") for equation in equations)
    return can_outline() and jax.Inline.XLA_LATE in modes


def needs_mark() -> bool:
    return platforms.is_cpu() and jax.__version_info__ < (0, 12, 1)


def _is_emittable(jaxpr: Any) -> bool:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names <= _EMITTABLE and all(map(_is_emittable, subjaxprs(jaxpr)))


def unless_transformed(special: Callable[..., Any], plain: Callable[..., Any]) -> Any:
    """`special`, or `plain` under `vmap`, which turns a store into a scatter, and under `jvp`.

    Without a rule for `jvp`, that of `custom_vmap` gets the axes of `jacfwd` wrong. No release ends
    that, up to jax 0.12.2.
    """
    mappable = custom_vmap(special)
    function = jax.custom_jvp(lambda *args: mappable(*args))

    @mappable.def_vmap
    def mapped(size: int, are_mapped: list[bool], *args: Array) -> tuple[Any, Any]:
        axes = tuple(0 if is_mapped else None for is_mapped in are_mapped)
        result = jax.vmap(plain, axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        # A zero tangent is left out, as its product with an infinite setting would be NaN.
        varying = {at: dx for at, dx in enumerate(tangents) if not isinstance(dx, SymbolicZero)}

        def of_varying(moved: dict[int, Array]) -> Any:
            return plain(*(moved.get(at, arg) for at, arg in enumerate(args)))

        return jax.jvp(of_varying, ({at: args[at] for at in varying},), (varying,))

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def marked_loop(start: Array, stop: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """`lax.fori_loop`, compiled as one kernel. `body` must write with `scatter`."""
    from jax.experimental.xla_metadata import set_xla_metadata

    trace = jax.make_jaxpr(lambda end: lax.fori_loop(start, end, body, carry), return_shape=True)
    traced, shapes = trace(stop)

    def run(stop: Array, *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, operands, stop)

    def run_using_all(stop: Array, *operands: Array) -> list[Array]:
        # XLA aborts the process if a kernel has an operand that it does not use, and may itself
        # simplify the last use away. This test uses each, and always holds. jax 0.10.2 needs it,
        # and 0.12.2 does not.
        count = sum((operand[(0,) * operand.ndim] != 0).astype(jnp.uint32) for operand in operands)
        return run(jnp.where(count <= len(operands), stop, 0), *operands)

    def run_marked(*operands: Array) -> list[Array]:
        # Without the barrier XLA copies a constant into the call, which leaves its operand unused.
        results = jax.jit(run_using_all)(*lax.optimization_barrier(operands))
        return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")

    can_mark = _is_emittable(traced.jaxpr) and all(const.size for const in traced.consts)
    chosen = unless_transformed(run_marked, run) if can_mark else run
    return jax.tree.unflatten(jax.tree.structure(shapes), chosen(stop, *traced.consts))


def one_kernel(function: Callable[[], Any]) -> Any:
    """Returns `function()` from one kernel, even where XLA would find it too long for that."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def once(_: Array, zeros: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, traced.consts)

    zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in traced.out_avals]
    results = marked_loop(jnp.int32(0), jnp.int32(1), once, zeros)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def prefetch(table: Array, indices: Array) -> Array:
    """Reads an entry of each `table[index, slot]`, and returns zeros like `indices`.

    A loop of such short steps has many cache misses under way at once, so a gather after it is
    quicker by more than it costs. Add a zero to what must come after: XLA does not see that it is.
    """
    if not platforms.is_cpu() or not jax.typeof(table).sharding.mesh.empty:
        return jnp.zeros_like(indices)
    slots = 0 if table.nbytes <= len(table) * CACHE_LINE_BYTES else slice(None)
    at = lax.stop_gradient(table).at[indices, slots, *[0] * (table.ndim - 2)]
    touched = lax.optimization_barrier(at.get(mode="clip", wrap_negative_indices=False))
    is_nonzero = (touched[:, *[0] * (touched.ndim - 1)] != 0).astype(indices.dtype)
    return lax.shift_right_logical(is_nonzero, jnp.ones_like(indices))


def interleave(vectors: Sequence[Array]) -> Array:
    """Returns `jnp.stack(vectors, 1)`, written a row at a time.

    A stack writes single numbers, and a processor stalls when it reads those back as a row.
    """
    shape = (len(vectors[0]), len(vectors), *vectors[0].shape[1:])
    columns = [jnp.broadcast_to(vector[:, None], shape) for vector in vectors]
    return lax.select_n(lax.broadcasted_iota(jnp.int32, shape, 1), *columns)


def store(array: Array, index: Array, value: Array) -> Array:
    """Returns `array` with `value` at an unsigned `index`, in a time that its size does not set."""
    if STORES_IN_PLACE or array.nbytes <= _MAX_COPIED_BYTES:
        return lax.dynamic_update_index_in_dim(array, value, index, 0)
    # A scatter keeps the loop out of a kernel. With one index, XLA would make it a plain store.
    return array.at[jnp.stack([index, index])].set(value, mode="clip")


def scatter(array: Array, indices: Array, updates: Array, *, add: bool = False) -> Array:
    """`array.at[indices].set(updates, mode="drop")` or its `add`, as a loop of stores."""

    def plain(array: Array, indices: Array, updates: Array) -> Array:
        at = array.at[indices]
        return (at.add if add else at.set)(updates, mode="drop")

    def looped(array: Array, indices: Array, updates: Array) -> Array:
        def store(position: Array, array: Array) -> Array:
            index = lax.dynamic_index_in_dim(indices, position, keepdims=False)
            old = lax.dynamic_slice_in_dim(array, index, 1)
            new = lax.dynamic_slice_in_dim(updates, position, 1)
            new = jnp.where(index < len(array), old + new if add else new, old)
            return lax.dynamic_update_slice_in_dim(array, new, index, 0)

        return lax.fori_loop(jnp.uint32(0), jnp.uint32(len(indices)), store, array)

    return unless_transformed(looped, plain)(array, indices, updates)
