"""Takes back a short last batch, so that a resumed run fills it as an unbroken one would."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState


class Unfinished(NamedTuple):
    rows: SparseRows
    before: LearnerState  # Its table has only the features of `rows`, by rising index.

    @classmethod
    def of(cls, rows: SparseRows, state: LearnerState) -> "Unfinished":
        """Before `state` learns from `rows`."""
        touched = state._replace(table=state.table[np.unique(rows._indices)])
        return cls(rows, jax.tree.map(np.array, touched))

    def undone(self, state: LearnerState) -> LearnerState:
        table = state.table.at[np.unique(self.rows._indices)].set(self.before.table)
        return jax.tree.map(jnp.array, self.before._replace(table=None))._replace(table=table)  # type: ignore[arg-type]

    def led_to(self, state: LearnerState) -> bool:
        """False once the user has put a state that learnt on in its place."""
        return int(self.before.num_rows) + len(self.rows) == int(state.num_rows) or (
            int(state.num_rows) == np.iinfo(np.int32).max
        )
