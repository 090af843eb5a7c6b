"""Nested loops that read and write single elements of arrays of any size, as one CPU kernel.

XLA dispatches each operation of a loop alone, up to a hundred times slower, if two with large
operands are independent (see `xla_cpu.BLOCK_BYTES`). It also copies an array unless each read is
known to precede the write. So `Memory` chains all accesses in the order of the program: each index
gains a 0 that is computed from the access before. XLA does not see that it is 0, and LLVM does.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import platforms, xla_cpu

# jax 0.10 makes a marked loop one kernel in any case. It also drops a barrier before it fuses, so
# there the chain would repeat reads after a write, and copy the array for them.
NEEDS_CHAIN = jax.__version_info__ >= (0, 11)
Body = Callable[["Memory", Array, Any], Any]  # (memory, index, carry) -> carry


class Memory:
    """The accesses of one iteration of a loop. No index may be negative.

    Without the chain, an array is copied if what was read from it is used after a write to it.
    """

    def __init__(self) -> None:
        self._last: Array | None = None

    def _after_last(self, index: Any) -> Array:
        index = jnp.asarray(index).astype(jnp.uint32)
        if self._last is None or not NEEDS_CHAIN:
            return index
        return index + lax.shift_right_logical((self._last != 0).astype(jnp.uint32), jnp.uint32(1))

    def get(self, array: Array, index: Any) -> Array:
        # Without the barrier, XLA repeats the read in each operation that uses it.
        element = lax.dynamic_index_in_dim(array, self._after_last(index), keepdims=False)
        self._last = value = lax.optimization_barrier(element)
        return value

    def put(self, array: Array, index: Any, value: Array) -> Array:
        array = xla_cpu.store(array, self._after_last(index), value)
        self.get(array, index)
        return array

    def add(self, array: Array, index: Any, value: Array) -> Array:
        return self.put(array, index, self.get(array, index) + value)

    def loop(self, start: Any, stop: Any, body: Body, carry: Any, stride: int = 1) -> Any:
        def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
            return state[0] + stride, body(Memory(), *state)

        start, stop = self._after_last(start).astype(jnp.int32), jnp.asarray(stop, jnp.int32)
        self._last, carry = lax.while_loop(lambda state: state[0] < stop, step, (start, carry))
        return carry


def loop(count: Any, body: Body, carry: Any) -> Any:
    """Runs `body` for the indices from 0 to `count`. It has no reverse derivative."""
    run: Any = xla_cpu.marked_loop if platforms.is_cpu() else lax.fori_loop
    stop = jnp.asarray(count, jnp.int32)
    return run(jnp.int32(0), stop, lambda index, carry: body(Memory(), index, carry), carry)
