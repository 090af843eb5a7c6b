"""Private implementation. The public names are in `optax_ext` and `optax_ext.io`."""
