"""The dual simplex, the bounds and the tree of a mixed-integer linear program."""
