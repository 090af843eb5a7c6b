"""Finds the pattern of a linear map from its jaxpr, on the host.

Each element of each array gets the set of inputs on which it may depend (Griewank and Walther,
Evaluating Derivatives, 2008, chapter 7). Both sides of a branch count, so the pattern holds at
every point. An operation without a rule makes each result depend on all of its operands.
"""
