"""How each linear primitive passes on the dependence of its operands."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from optax_ext._src.tracing import jaxprs
from optax_ext._src.tracing.sparsity.index_sets import MAX_UNION_ENTRIES, IndexSets, TooDense
from optax_ext._src.tracing.sparsity.values import Known, Value, depends, sets_of

# Our own. The zeros of a matrix count only in longer sums. Those of a small one, such as a system's
# dynamics, come and go with the data, and each new pattern is compiled anew.
MAX_FULL_CONTRACTION = 32
MAX_KERNEL_ENTRIES = 256  # Of a convolution that is followed entry by entry.


class Site(NamedTuple):
    """An equation, of whose operands at least one depends on the inputs."""

    table: IndexSets
    equation: JaxprEqn
    operands: list[Value]

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return shape_of(self.equation.outvars[0])

    @property
    def sets(self) -> list[np.ndarray]:
        return list(map(sets_of, self.operands, map(shape_of, self.equation.invars)))


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def everything(site: Site) -> list[np.ndarray]:
    sets = np.concatenate([sets.ravel() for sets in site.sets])
    union = site.table.reduced(sets, [0])[0]
    return [np.broadcast_to(union, shape_of(var)) for var in site.equation.outvars]


def _elementwise(site: Site) -> np.ndarray:
    result, *rest = (operand for operand in site.operands if isinstance(operand, np.ndarray))
    for sets in rest:
        result = site.table.union(result, sets)
    return np.broadcast_to(result, site.shape)


def _select(site: Site) -> np.ndarray:
    which = site.operands[0]
    if not isinstance(which, Known) or which.is_data:
        return _elementwise(site)
    return np.choose(which.value.astype(int), site.sets[1:])


def _moved(site: Site) -> list[np.ndarray]:
    """For a primitive that only moves its operands' elements."""
    return list(map(np.asarray, jaxprs.as_function(site.equation)(*site.sets)))


def _slice(site: Site) -> np.ndarray:
    starts, limits = site.params["start_indices"], site.params["limit_indices"]
    strides = site.params["strides"] or [1] * len(starts)
    window: Any = (*map(slice, starts, limits, strides), ...)
    return site.sets[0][window]


def _reshape(site: Site) -> np.ndarray:
    order = site.params["dimensions"] if site.equation.primitive.name == "reshape" else None
    return (site.sets[0] if order is None else site.sets[0].transpose(order)).reshape(site.shape)


def _broadcast(site: Site) -> np.ndarray:
    sets, kept = site.sets[0], site.params["broadcast_dimensions"]
    lengths = dict(zip(kept, sets.shape, strict=True))
    shape = [lengths.get(axis, 1) for axis in range(len(site.shape))]
    return np.broadcast_to(sets.transpose(np.argsort(kept)).reshape(shape), site.shape)


def _pad(site: Site) -> Any:
    (sets, padding), config = site.sets, site.params["padding_config"]
    if any(min(low, high) < 0 for low, high, _ in config):
        return _moved(site)
    result = np.full(site.shape, padding)
    pairs = zip(config, site.shape, strict=True)
    result[tuple(slice(low, end - high, gap + 1) for (low, high, gap), end in pairs)] = sets
    return result


def _window(site: Site, starts: list[Value], sizes: Any) -> tuple[Any, list[int]]:
    """Returns the slices of a dynamic window, and the axes along which its place is unknown."""
    slices, unknown = [], []
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        room, first = site.sets[0].shape[axis] - size, 0
        if room and isinstance(start, Known):
            first = min(max(int(start.value), 0), room)
        elif room:
            unknown.append(axis)
        slices.append(slice(first, first + size))
    return (*slices, ...), unknown


def _dynamic_slice(site: Site) -> np.ndarray:
    window, unknown = _window(site, site.operands[1:], site.shape)
    return site.table.mixed(site.sets[0], unknown)[window]


def _dynamic_update_slice(site: Site) -> np.ndarray:
    old, update = site.sets[:2]
    window, unknown = _window(site, site.operands[2:], update.shape)
    result = np.zeros_like(old) if unknown else old.copy()
    result[window] = update
    return site.table.union(old, site.table.mixed(result, unknown)) if unknown else result


def _gathered(
    site: Site, array: np.ndarray, numbers: Any, sizes: Any
) -> tuple[np.ndarray, list[int]]:
    """Returns the position in `array` of each gathered element, or −1 if it has none.

    If the indices are unknown they count as 0, and the axes that they index are returned too.
    """
    indices, unknown = site.operands[1], []
    if not isinstance(indices, Known):
        indices = Known.of(np.zeros(shape_of(site.equation.invars[1]), np.int32))
        unknown = [axis for axis in numbers.start_index_map if sizes[axis] < array.shape[axis]]
    positions = np.arange(array.size, dtype=np.int32).reshape(array.shape)
    mode = site.params["mode"]
    if site.equation.primitive is not lax.gather_p and mode != lax.GatherScatterMode.CLIP:
        mode = "fill"  # A scatter drops what is out of bounds.
    found = lax.gather(positions, indices.value, numbers, sizes, mode=mode, fill_value=-1)
    return np.asarray(found), unknown


def _gather(site: Site) -> np.ndarray:
    sets, params = site.sets[0], site.params
    sources, unknown = _gathered(site, sets, params["dimension_numbers"], params["slice_sizes"])
    return np.append(site.table.mixed(sets, unknown), np.int32(0))[sources]


def _scatter(site: Site) -> np.ndarray:
    old, _, updates = site.sets
    scattered = site.params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(*scattered)  # Its transpose has the same, in that order.
    collapsed = {*scattered.inserted_window_dims, *scattered.operand_batching_dims}
    lengths = (updates.shape[axis] for axis in scattered.update_window_dims)
    sizes = tuple(1 if axis in collapsed else next(lengths) for axis in range(old.ndim))
    targets, unknown = _gathered(site, old, numbers, sizes)
    targets, updates = targets[targets >= 0], updates[targets >= 0]
    added = site.table.grouped(targets, updates, old.size).reshape(old.shape)
    if site.equation.primitive is lax.scatter_p and isinstance(site.operands[1], Known):
        old = old.copy()
        old.flat[targets] = 0
    return site.table.union(old, site.table.mixed(added, unknown))


def _dot(site: Site) -> np.ndarray:
    contracted, batched = site.params["dimension_numbers"]

    def as_stack(side: int, array: np.ndarray) -> np.ndarray:
        """Returns shape (batch, free, contracted)."""
        free = [i for i in range(array.ndim) if i not in (*contracted[side], *batched[side])]
        groups = batched[side], free, contracted[side]
        shape = [math.prod(array.shape[axis] for axis in axes) for axes in groups]
        return array.transpose([axis for axes in groups for axis in axes]).reshape(shape)

    def through(side: int) -> np.ndarray:
        """Returns shape (batch, free of `side`, free of the other or 1)."""
        sets, other = as_stack(side, site.sets[side]), site.operands[1 - side]
        num_batches, num_free, length = sets.shape
        if length <= MAX_FULL_CONTRACTION or not isinstance(other, Known):
            return site.table.reduced(sets, [2])
        is_nonzero = as_stack(1 - side, other.value != 0)
        count, num_others = np.count_nonzero(is_nonzero), is_nonzero.shape[1]
        if 2 * count > is_nonzero.size or count * num_free > MAX_UNION_ENTRIES:
            return site.table.reduced(sets, [2])
        batch, row, term = (index[:, None] for index in np.nonzero(is_nonzero))
        free = np.arange(num_free)[None]
        groups = (batch * num_free + free) * num_others + row
        size = num_batches * num_free * num_others
        found = site.table.grouped(groups.ravel(), sets[batch, free, term].ravel(), size)
        return found.reshape(num_batches, num_free, num_others)

    none = np.zeros((1, 1, 1), np.int32)
    left, right = (through(side) if depends(site.operands[side]) else none for side in (0, 1))
    shape = [*as_stack(0, site.sets[0]).shape[:2], as_stack(1, site.sets[1]).shape[1]]
    return np.broadcast_to(site.table.union(left, right.swapaxes(1, 2)), shape).reshape(site.shape)


def _sparse_dot(site: Site) -> Any:
    """For a `BCOO` or a `BCSR` matrix times an array, with any batch axes from a `vmap`."""
    (values, *given, _), (*_, sets) = site.operands, site.sets
    (summed, dense_summed), (batched, dense_batched) = site.params["dimension_numbers"]
    shape, depth = site.params["lhs_spinfo"].shape, len(batched)
    indices = [index.value for index in given if isinstance(index, Known)]
    is_plain = len(shape) == depth + 2 and len(summed) == 1 and site.sets[0].ndim == depth + 1
    if not is_plain or depends(values) or len(indices) < len(given):
        return everything(site)
    # The entries of a whole batch count for each of its members.
    if len(indices) == 1:
        entries = indices[0].reshape(-1, 2).T
    else:
        columns, offsets = (index.reshape(-1, index.shape[-1]) for index in indices)
        rows = [np.searchsorted(each, np.arange(columns.shape[1]), "right") - 1 for each in offsets]
        entries = np.reshape(np.broadcast_arrays(rows, columns), (2, -1))
    entries = entries[:, (shape[depth:] > entries.T).all(axis=1)]  # Padding is out of range.
    rows, terms = entries if summed[0] > depth else entries[::-1]
    sets = np.moveaxis(sets, [*dense_summed, *dense_batched], range(depth + 1))
    width, length = sets[0].size, site.shape[depth]
    groups = rows[:, None].astype(np.int64) * width + np.arange(width)[None]
    found = site.table.grouped(groups.ravel(), sets[terms].ravel(), length * width)
    return np.moveaxis(found.reshape(length, *sets.shape[1:]), 0, depth)


def _convolution(site: Site) -> Any:
    sets, kernel = site.sets
    if depends(site.operands[1]) or kernel.size > MAX_KERNEL_ENTRIES:
        return everything(site)
    if kernel.size * math.prod(site.shape) > MAX_UNION_ENTRIES:
        raise TooDense
    bind = jaxprs.as_function(site.equation, preferred_element_type=None)
    units = np.eye(kernel.size, dtype=np.int32).reshape(-1, *kernel.shape)
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU has no convolution of integers.
        (shifted,) = jax.vmap(bind, (None, 0))(sets, units)
    return site.table.reduced(np.asarray(shifted), [0])[0]


def _along(axes: Callable[[Site], Any], operand: int = 0) -> Callable[[Site], Any]:
    """Returns the rule of a map that mixes one operand along some axes."""

    def rule(site: Site) -> Any:
        if sum(map(depends, site.operands)) > depends(site.operands[operand]):
            return everything(site)
        sets = site.sets[operand]
        found = site.table.reduced(sets, [axis % sets.ndim for axis in axes(site)])
        is_reduction = len(site.shape) < sets.ndim
        return found.reshape(site.shape) if is_reduction else np.broadcast_to(found, site.shape)

    return rule


_ELEMENTWISE = """
    add add_any complex conj convert_element_type copy div imag mul name neg real reduce_precision
    reshard sharding_constraint stop_gradient sub
""".split()  # noqa: SIM905
# Each returns one array, or a list of them. NumPy moves the commonest, as JAX would compile each.
RULES: dict[str, Callable[[Site], Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], _scatter),
    **dict.fromkeys(["bcoo_dot_general", "bcsr_dot_general"], _sparse_dot),
    **dict.fromkeys(["stack", "tile", "unstack"], _moved),
    **dict.fromkeys(["device_put", "optimization_barrier"], lambda site: site.sets),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda site: np.concatenate(site.sets, site.params["dimension"]),
    "conv_general_dilated": _convolution,
    "cumsum": _along(lambda site: [site.params["axis"]]),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "fft": _along(lambda site: range(-len(site.params["fft_lengths"]), 0)),
    "gather": _gather,
    "pad": _pad,
    "reduce_sum": _along(lambda site: site.params["axes"]),
    "reshape": _reshape,
    "rev": lambda site: np.flip(site.sets[0], site.params["dimensions"]),
    "select_n": _select,
    "slice": _slice,
    "split": lambda site: np.split(
        site.sets[0], np.cumsum(site.params["sizes"])[:-1], site.params["axis"]
    ),
    "squeeze": _reshape,
    "transpose": lambda site: site.sets[0].transpose(site.params["permutation"]),
    "triangular_solve": _along(lambda site: [-2 if site.params["left_side"] else -1], operand=1),
}
