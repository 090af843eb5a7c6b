"""What stands for an array while a pattern is found."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np


@dataclasses.dataclass(eq=False)
class Known:
    """An array that does not depend on the point. It is computed only if a rule reads it."""

    compute: Callable[[], Any]
    # Whether it comes from floats or from an array of the user's, which may change at each call.
    is_data: bool
    depth: int = 0  # How many operations in a row it takes.

    @classmethod
    def of(cls, value: Any, is_data: bool = False) -> "Known":
        return cls(lambda: value, is_data)

    @functools.cached_property
    def value(self) -> np.ndarray:
        return np.asarray(self.compute())


# The numbers of each element's `IndexSets`; or None, for an unknown array that depends on no input.
Value: TypeAlias = np.ndarray | Known | None


def depends(value: Value) -> bool:
    return isinstance(value, np.ndarray)


def sets_of(value: Value, shape: Sequence[int]) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else np.broadcast_to(np.int32(0), shape)
