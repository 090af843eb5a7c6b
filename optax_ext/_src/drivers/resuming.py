"""Takes up the state of an earlier run."""

import jax
import numpy as np

from optax_ext._src.core import matching
from optax_ext._src.core.types import PyTree


def checked_state(state: PyTree, fresh: PyTree) -> PyTree:
    """`state` in the containers of `fresh`, also if Orbax restored it without a target."""
    try:
        state = matching.matched("state", state, fresh)
        pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(fresh), strict=True)
        for (path, leaf), own in pairs:
            if np.shape(leaf) != np.shape(own):
                where = jax.tree_util.keystr(path)
                raise ValueError(f"state{where} has shape {np.shape(leaf)}, not {np.shape(own)}")
    except ValueError as error:
        raise ValueError(
            f"state does not fit this optimizer and these params: {error}. Pass the .state of an "
            "earlier result from the same optimizer, with the same sizes."
        ) from None
    return state
