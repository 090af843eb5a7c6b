"""Exact search: backtracking, branch and bound, and the bounds of the models that use it."""
