"""Newton, quasi-Newton and conjugate gradient methods."""
