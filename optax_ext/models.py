"""Whole problems in one call. Each gives a `Solution`, and works under `jit`, `vmap` and `grad`."""

from typing import TYPE_CHECKING

from optax_ext._src import lazy as _lazy

if TYPE_CHECKING:
    from optax_ext._src.models.fits import Uncertainty as Uncertainty
    from optax_ext._src.models.fits import curve_fit as curve_fit
    from optax_ext._src.models.fits import lstsq as lstsq

_HOMES = {
    "models.fits": ["Uncertainty", "curve_fit", "lstsq"],
}

__all__ = [name for names in _HOMES.values() for name in names]
__getattr__, __dir__ = _lazy.exports(__name__, _HOMES)
