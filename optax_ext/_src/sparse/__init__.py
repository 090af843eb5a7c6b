"""Linear models on sparse rows, at the cost of each row's own features."""
