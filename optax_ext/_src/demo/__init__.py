"""`optax-ext demo`, written with public names only, as a user would write it."""
